// Packs a long device message many fragments at a time. A wait for the GPU takes longer than
// sending a fragment does.
#pragma once

#include <vector>

#include "engine/transport.hpp"
#include "mca/ompi.hpp"

namespace vrdma::mca {

class ReadAhead {
  public:
    explicit ReadAhead(Transport& transport) : transport_(transport) {}

    /// As ompi::pack(), for a convertor of device memory.
    std::size_t pack(opal_convertor_t& convertor, std::byte* to, std::size_t size) noexcept;
    /// Its message has ended, perhaps before its last byte.
    void forget(const opal_convertor_t& convertor) noexcept;

  private:
    /// Bytes `start` to `end` of a message, of which those before `next` have been sent.
    struct Stretch {
        const opal_convertor_t* convertor;
        cuda_reg::Buffer* scratch;
        std::size_t start = 0;
        std::size_t next = 0;
        std::size_t end = 0;
    };

    /// Its own, if it has one, or else a new one, whose `scratch` may be null.
    Stretch take(const opal_convertor_t& convertor, std::size_t size) noexcept;
    static void fill(Stretch& stretch) noexcept;

    Transport& transport_;
    Lock lock_{opal_uses_threads};
    std::vector<Stretch> stretches_;
};

}  // namespace vrdma::mca
