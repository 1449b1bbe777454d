// One of our collective operations as a request of Open MPI's, with the program's buffers as its
// operands. The blocking, nonblocking and persistent forms differ only in who waits for it.
#pragma once

#include "ompi/mca/coll/vrdma/module.hpp"
#include "ompi/mca/coll/vrdma/operation.hpp"
#include "ompi/mca/coll/vrdma/plans/collectives.hpp"
#include "ompi/mca/pml/vrdma/payload.hpp"

namespace vrdma::coll {

class Request final : public ompi::CollectiveRequest, Operation {
  public:
    enum class Use : std::uint8_t { read, written, both };

    /// With an empty input and output. The caller describes the operation, and then calls one of
    /// the three functions below.
    static Request& make(Module& module, Kind kind) noexcept;
    static void free_spares() noexcept;

    /// Returns whether it is host memory.
    [[gnu::always_inline]] bool set_operand(Place place, const pml::Buffer& buffer,
                                            Use use) noexcept {
        if (!buffer.is_known_plain() || place.operand >= operands.size()) [[unlikely]] {
            return lease_operand(place, buffer, use);
        }
        operands[place.operand] = {buffer.bytes().data(), buffer.size()};
        return true;
    }
    void set_reduction(ompi_op_t* op, ompi_datatype_t* type) noexcept {
        op_ = op;
        type_ = type;
        shape.element = type->super.size;
    }

    /// These return one of Open MPI's error codes.
    int run() noexcept;
    int start(ompi_request_t** handle) noexcept;
    int persist(ompi_request_t** handle) noexcept;

    using Operation::is_mismatched;
    Shape shape;
    std::vector<std::size_t> sizes;  // as make_plan() takes them

  private:
    struct Leased {
        std::uint32_t operand;
        pml::Buffer buffer;
        Use use;
        pml::Lease lease{};
    };

    Request();
    ~Request();

    bool lease_operand(Place place, const pml::Buffer& buffer, Use use) noexcept;
    void open(Leased& leased) noexcept;
    /// Returns the error code.
    int close_operands() noexcept;
    void prepare(int its_tag, bool blocks) noexcept;
    /// Makes it one that the program holds.
    void hand_out(bool is_persistent) noexcept;
    void launch() noexcept;
    void finish() noexcept;
    void recycle() noexcept;
    void combine(const std::byte* in, std::byte* in_out, std::size_t size) noexcept override;
    static int restart(std::size_t count, ompi_request_t** requests) noexcept;

    static inline Request* spares_ = nullptr;
    static inline std::size_t spare_count_ = 0;
    static inline std::size_t kept_bytes_ = 0;  // by those

    Module* module_ = nullptr;
    Request* next_spare_ = nullptr;
    ompi_op_t* op_ = nullptr;
    ompi_datatype_t* type_ = nullptr;
    std::vector<Leased> leased_;
    /// What the plan was made for. Programs repeat their calls, so it is kept with the spare.
    Shape planned_shape_;
    std::uint64_t planned_topology_ = 0;
};

}  // namespace vrdma::coll
