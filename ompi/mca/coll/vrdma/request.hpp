// One of our collective operations as a request of Open MPI's, with the program's buffers as its
// operands. The blocking, nonblocking and persistent forms differ only in who waits for it.
#pragma once

#include <cassert>

#include "ompi/mca/coll/vrdma/ledger.hpp"
#include "ompi/mca/coll/vrdma/module.hpp"
#include "ompi/mca/coll/vrdma/operation.hpp"
#include "ompi/mca/coll/vrdma/reducer.hpp"
#include "ompi/mca/pml/vrdma/module.hpp"
#include "ompi/mca/pml/vrdma/payload.hpp"

namespace vrdma::coll {

class Request final : public ompi::CollectiveRequest, Operation {
  public:
    enum class Use : std::uint8_t { read, written, both };

    /// The caller describes the operation, and then calls run(), start() or persist().
    [[gnu::always_inline]] static Request& make(Module& module, Kind kind) noexcept {
        Request& request =
            *(opal_uses_threads || spares_ == nullptr ? lock_and_take_spare() : take_spare());
        Port::claim(request.likely_line);
        request.module_ = &module;
        // A copy of a temporary would have to wait until the stores of the last message have left
        // the core.
        std::construct_at(&request.shape)->kind = kind;
        request.is_mismatched = false;
        request.operands[input.operand].size = request.operands[output.operand].size = 0;
        return request;
    }
    /// Frees what is kept from one call to the next.
    static void free_spares() noexcept;

    [[gnu::always_inline]] void set_operand(Place place, const pml::Buffer& buffer,
                                            Use use) noexcept {
        if (!buffer.is_known_plain()) [[unlikely]] {
            lease_operand(place, {buffer.base, buffer.count, buffer.type}, use);
            return;
        }
        Payload& operand = operands[place.operand];
        assert(operand.is_plain());
        operand.base = buffer.bytes().data();
        operand.size = buffer.size();
    }
    /// Makes room for the next listed block.
    Place add_operand() {
        operands.emplace_back();
        return {static_cast<std::uint32_t>(operands.size() - 1)};
    }
    void set_reduction(ompi_op_t* op, ompi_datatype_t* type) noexcept {
        std::construct_at(&reducer_, op, type);
        arithmetic = reducer_.arithmetic();
        shape.element = std::max<std::size_t>(type->super.size, 1);
        shape.keeps_order = arithmetic == Arithmetic::programs && !ompi::commutes(op);
    }

    /// These return one of Open MPI's error codes.
    int run() noexcept;
    /// `creation` is the number of the communicator that Open MPI makes with this reduction, if
    /// any.
    int start(ompi_request_t** handle, std::optional<std::uint32_t> creation = {}) noexcept;
    int persist(ompi_request_t** handle) noexcept;

    using Operation::is_mismatched;
    Shape shape;
    Lists lists;

    [[nodiscard]] const char* name() const noexcept override { return name_of(shape.kind); }

  private:
    struct Leased {
        std::uint32_t operand;
        pml::Buffer buffer;
        Use use;
        pml::Lease lease{};
    };

    Request();
    ~Request();

    /// Only the program's threads use the spares, so they need the lock only if there are several.
    [[gnu::always_inline]] static Request* take_spare() noexcept {
        --spare_count_;
        kept_bytes_ -= spares_->operands.front().size;
        return std::exchange(spares_, spares_->next_spare_);
    }
    static Request* lock_and_take_spare() noexcept;
    void lease_operand(Place place, const pml::Buffer& buffer, Use use) noexcept;
    void open(Leased& leased) noexcept;
    /// Returns the error code.
    int close_operands() noexcept;
    /// The caller of these four holds the lock.
    [[gnu::always_inline]] void prepare(Series series, std::uint32_t creation = 0) noexcept;
    [[gnu::noinline]] void prepare_choice() noexcept;
    [[gnu::always_inline]] void recycle() noexcept;
    [[gnu::noinline]] void trim() noexcept;
    /// Prepares the request to be returned to the program.
    void hand_out(bool is_persistent) noexcept;
    void launch() noexcept;
    void finish() noexcept;

    void combine(const std::byte* in, std::byte* in_out, std::size_t size) noexcept override {
        reducer_.apply(in, in_out, size);
    }
    static int restart(std::size_t count, ompi_request_t** requests) noexcept;

    static inline Request* spares_ = nullptr;
    static inline std::size_t spare_count_ = 0;
    static inline std::size_t kept_bytes_ = 0;  // of their scratch memory

    Module* module_ = nullptr;
    Request* next_spare_ = nullptr;
    Reducer reducer_;
    std::vector<Leased> leased_;
};

}  // namespace vrdma::coll
