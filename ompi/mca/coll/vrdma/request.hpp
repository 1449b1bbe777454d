// One of our collective operations as a request of Open MPI's, with the program's buffers as its
// operands. The blocking, nonblocking and persistent forms differ only in who waits for it.
#pragma once

#include <cassert>

#include "ompi/mca/coll/vrdma/ledger.hpp"
#include "ompi/mca/coll/vrdma/module.hpp"
#include "ompi/mca/coll/vrdma/operation.hpp"
#include "ompi/mca/coll/vrdma/plans/collectives.hpp"
#include "ompi/mca/coll/vrdma/signature.hpp"
#include "ompi/mca/pml/vrdma/module.hpp"
#include "ompi/mca/pml/vrdma/payload.hpp"

namespace vrdma::coll {

class Request final : public ompi::CollectiveRequest, Operation {
  public:
    enum class Use : std::uint8_t { read, written, both };

    /// The caller describes the operation, and then calls one of
    /// the three functions below.
    [[gnu::always_inline]] static Request& make(Module& module, Kind kind) noexcept {
        Request* request = take_spare();
        request->module_ = &module;
        request->shape = {kind};
        request->is_mismatched = false;
        request->is_repeatable_ = true;
        request->signature_.reset();
        return *request;
    }
    static void free_spares() noexcept;

    /// Returns whether it is host memory.
    [[gnu::always_inline]] bool set_operand(Place place, const pml::Buffer& buffer,
                                            Use use) noexcept {
        if (!buffer.is_known_plain() || place.operand >= operands.size()) [[unlikely]] {
            return lease_operand(place, buffer, use);
        }
        Payload& operand = operands[place.operand];
        assert(operand.is_plain());
        is_repeatable_ = is_repeatable_ && ompi_datatype_is_predefined(buffer.type) != 0;
        operand.base = buffer.bytes().data();
        operand.size = buffer.size();
        return true;
    }
    void set_reduction(ompi_op_t* op, ompi_datatype_t* type) noexcept {
        op_ = op;
        type_ = type;
        shape.element = type->super.size;
    }

    /// With a signature, run() may keep the request for repeat().
    void sign(const Signature& signature) noexcept { signature_ = signature; }

    /// The short path of a blocking call: runs the request that its like has left, on these
    /// buffers. Returns one of Open MPI's error codes, or nothing if there is no such request.
    [[gnu::always_inline]] static std::optional<int> repeat(Module& module,
                                                            const Signature& signature,
                                                            Signature::Buffers buffers) noexcept;
    /// These return one of Open MPI's error codes.
    int run() noexcept;
    /// `creation` is the number of the communicator that Open MPI makes with this reduction, if
    /// any.
    int start(ompi_request_t** handle, std::optional<std::uint32_t> creation = {}) noexcept;
    int persist(ompi_request_t** handle) noexcept;

    using Operation::is_mismatched;
    Shape shape;
    std::vector<std::size_t> sizes;  // as make_plan() takes them

    [[nodiscard]] const char* name() const noexcept override {
        constexpr std::array names{"a barrier",        "a broadcast",  "a reduce",   "an allreduce",
                                   "a reduce-scatter", "an allgather", "an alltoall"};
        return names.at(static_cast<std::size_t>(shape.kind));
    }

  private:
    struct Leased {
        std::uint32_t operand;
        pml::Buffer buffer;
        Use use;
        pml::Lease lease{};
    };

    /// Programs repeat their calls, so the last few plans stay with a spare.
    struct KeptPlan {
        std::uint64_t topology = 0;
        Shape shape;
        Plan plan;
    };

    static constexpr unsigned repeatable_bits = 6;

    static Request* take_spare() noexcept;
    Request();
    ~Request();

    bool lease_operand(Place place, const pml::Buffer& buffer, Use use) noexcept;
    void open(Leased& leased) noexcept;
    /// Returns the error code.
    int close_operands() noexcept;
    [[gnu::always_inline]] void prepare(Series series) noexcept;
    [[gnu::noinline]] void replan(KeptPlan& kept) noexcept;
    [[gnu::noinline]] void prepare_choice() noexcept;
    [[gnu::noinline]] void trim_spares() noexcept;
    [[nodiscard]] std::size_t footprint() const noexcept {
        return operands.front().size + plans_bytes_;
    }
    /// Prepares the request to be returned to the program.
    void hand_out(bool is_persistent) noexcept;
    void launch() noexcept;
    void finish() noexcept;
    /// Takes the rest of a blocking call's steps, and gives the request up.
    [[gnu::noinline]] int run_to_end() noexcept;
    /// Keeps it for repeat() if it suits that, and otherwise as a spare.
    void retire() noexcept;
    void recycle() noexcept;
    void shed_memory() noexcept;
    void combine(const std::byte* in, std::byte* in_out, std::size_t size) noexcept override;
    static int restart(std::size_t count, ompi_request_t** requests) noexcept;

    static inline Request* spares_ = nullptr;
    static inline std::size_t spare_count_ = 0;
    static inline std::size_t kept_bytes_ = 0;  // by those
    /// Requests of short blocking calls, ready to run again, by the hashes of their signatures.
    static inline std::array<Request*, 1U << repeatable_bits> repeatable_{};

    std::optional<Signature> signature_;
    bool is_repeatable_ = false;  // its operands are host memory, of predefined datatypes
    std::uint32_t call_ = 0;      // as the ledger has it
    Module* module_ = nullptr;
    Request* next_spare_ = nullptr;
    ompi_op_t* op_ = nullptr;
    ompi_datatype_t* type_ = nullptr;
    std::vector<Leased> leased_;
    std::array<KeptPlan, 16> plans_;
    std::size_t plans_bytes_ = 0;
    Choice choice_;
};

inline std::optional<int> Request::repeat(Module& module, const Signature& signature,
                                          Signature::Buffers buffers) noexcept {
    Request* unfinished = nullptr;
    {
        const std::scoped_lock guard(pml::matcher->transport().lock());
        Request*& kept = repeatable_.at(signature.hash(repeatable_bits));
        if (kept == nullptr || !(*kept->signature_ == signature)) {
            return std::nullopt;
        }
        const auto point = [&](Place place, const void* address) {
            Payload& operand = kept->operands[place.operand];
            operand.base = from_wire(to_wire(address));
            return !pml::Buffer::needs_care || address == nullptr || operand.size == 0 ||
                   host_memory.contains(address);
        };
        if (!point(input, buffers.in) || !point(output, buffers.out)) {
            return std::nullopt;
        }
        kept->context = &pml::context_of(module.comm);
        kept->tag = module.ledger->enter(Series::blocking, kept->call_);
        // Polling may drop the lock, and another thread must not find the request meanwhile.
        unfinished = std::exchange(kept, nullptr);
        if (unfinished->start_directly()) [[likely]] {
            if (Request* other = std::exchange(kept, std::exchange(unfinished, nullptr)))
                [[unlikely]] {
                other->recycle();
            }
        }
    }
    if (unfinished != nullptr) [[unlikely]] {
        unfinished->module_ = &module;
        return unfinished->run_to_end();
    }
    pml::progress_now_and_then();
    return OMPI_SUCCESS;
}

}  // namespace vrdma::coll
