// The copies between device memory and fragments, for short and non-contiguous messages.
//
// Open MPI makes one blocking copy for each block of a datatype, all on one stream of the first
// context that it saw. vrdma makes them in its place: in the buffer's own context, and gathered
// into two-dimensional copies with one wait for the whole fragment.
#pragma once

#include "core/wire.hpp"
#include "mca/ompi.hpp"

namespace vrdma::mca::device_copies {

/// To be called at each start. Leaves Open MPI's copies alone if another BTL relies on them.
void take_over(bool has_driver, bool allowed);
/// Whether they are ours.
extern bool taken_over;

/// As ompi::pack(), for a convertor of device memory.
std::size_t pack(opal_convertor_t& convertor, std::byte* to, std::size_t size) noexcept;

/// Open MPI is about to pack device memory into this room, up to its last byte.
void expect_packing(Bytes room) noexcept;

/// While it lives, Open MPI unpacks this message. It goes from front to back and completes the
/// receive only after the last block, so all before that one can wait for it.
class Unpacking {
  public:
    explicit Unpacking(Bytes message) noexcept;
    Unpacking(const Unpacking&) = delete;
    Unpacking& operator=(const Unpacking&) = delete;
    ~Unpacking();

  private:
    Bytes outer_;  // deliveries nest
};

}  // namespace vrdma::mca::device_copies
