// Carries out a plan as sends and receives of the matching layer. Whichever thread makes progress
// advances it, the background thread included. It knows nothing of Open MPI.
#pragma once

#include <cassert>
#include <memory>

#include "core/float_mode.hpp"
#include "matching/matcher.hpp"
#include "ompi/mca/coll/vrdma/peer_terms.hpp"
#include "ompi/mca/coll/vrdma/plans/shared_plan.hpp"

namespace vrdma::coll {

/// Long data is cut more coarsely if every rank has its operands on a device. Each rank chooses its
/// own memory, so they first find that out by a ballot.
struct Choice {
    SharedPlan ballot;
    /// The rest is set only on a rank that votes for the device.
    SharedPlan coarse{};
    /// For a reduction, a plan whose scratch memory is the device's, and whose reductions are
    /// launches. It sends the same messages as `coarse` and gives the same bits, so each rank takes
    /// the one that it can.
    SharedPlan on_device{};
    cuda_reg::Reduction reduction{};
    cuda_reg::GpuContext* device = nullptr;
};

/// What Operation::combine() can be given, and where it may run.
enum class Arithmetic : std::uint8_t {
    unaligned,  // any multiple of 64 bytes, such as a piece of a message where it lies; any thread
    aligned,    // whole elements, which are aligned; any thread
    programs,  // the same, but it is the program's code: only on its threads, and with no lock held
};

/// The caller fills in the first group of public members and Completion::notify, and leaves the
/// operation alone until it ends. It may then be started again.
class Operation : public Completion, matching::Task, matching::Absorber {
  public:
    explicit Operation(matching::Matcher& matcher) : matcher_(matcher) {}
    Operation(const Operation&) = delete;
    Operation& operator=(const Operation&) = delete;

    /// Returns true if it has ended already. Otherwise it is notified when it has. A blocking one
    /// looks for each message for a while, before it leaves that to progress. The caller is one of
    /// the program's threads, and holds the lock exactly once.
    bool start() noexcept;
    /// Has the next progress call start it, for a caller that may be the background thread. A
    /// program's thread must have met the plan's ranks, and all operands are host memory. It is not
    /// notified.
    void start_from_progress(FloatMode mode) noexcept;
    /// The oldest send or receive that is under way, or null. The caller holds the lock.
    [[nodiscard]] matching::Request* blocked_on() const noexcept {
        return !messages_.empty() ? messages_.front() : copies_.front();
    }

    /// Frees the scratch memory, which is otherwise kept from one start to the next.
    void free_scratch() noexcept;

    SharedPlan plan;
    std::optional<Choice> choice;  // which may put another in its place
    /// The operands, by their numbers in the plan. The first is the scratch memory, which start()
    /// sets.
    std::vector<Payload> operands{output.operand + 1};
    bool has_device_operands = false;
    Arithmetic arithmetic = Arithmetic::aligned;
    matching::Context* context = nullptr;
    /// The same on all ranks, and on no other operation that is under way in that context.
    matching::MatchTag tag = 0;
    bool blocking = false;
    /// The operands are not of the sizes that the plan needs. It then fails, on all ranks.
    bool is_mismatched = false;

    matching::Outcome outcome = matching::Outcome::done;
    bool is_over = false;  // for one that is not notified
    /// For Port::claim(): where the next message to the last plan's first destination will go.
    /// Programs repeat their calls, so a caller may claim it while it describes the next one.
    const std::byte* likely_line = nullptr;

  protected:
    ~Operation() = default;

    /// The reduction, on so many bytes.
    virtual void combine(const std::byte* in, std::byte* in_out, std::size_t size) noexcept = 0;

  private:
    /// A send or a receive. Copies that involve a device are messages from this rank to itself.
    struct Part : matching::Request, Link<1> {
        const Step* step = nullptr;
    };
    /// Takes a reduction that is the program's code to one of its threads.
    struct Handover : Completion {
        Operation* operation;
    };
    struct Free {
        void operator()(std::byte* memory) const noexcept { std::free(memory); }
    };

    [[gnu::noinline]] void grow_scratch(std::size_t size) noexcept;
    /// Starts on the first step of that plan.
    void use(const Plan& next) noexcept {
        running_ = &next;
        next_ = next.steps.data();
        if (next.scratch_size > operands.front().size) [[unlikely]] {
            grow_scratch(next.scratch_size);
        }
    }
    [[gnu::noinline]] void meet() noexcept;
    bool advance() noexcept override;
    /// Takes as many steps as it can, and returns whether it has ended.
    [[gnu::always_inline]] bool run() noexcept;
    /// Returns whether all of the running plan's steps have ended.
    bool run_plan() noexcept;

    // Those of these that return a bool say whether the step is over. If not, it is taken again.
    [[gnu::always_inline]] bool take(const Step& step, std::size_t& worked) noexcept;
    [[gnu::always_inline]] void send(const Step& step) noexcept;
    [[gnu::noinline]] void send_any(const Step& step, int rank) noexcept;
    [[gnu::noinline]] void send_to_many(const Step& step) noexcept;
    [[gnu::always_inline]] bool receive_now(const Step& step) noexcept;
    [[gnu::noinline]] void post(const Step& step, Place place, Absorber* absorber) noexcept;
    [[gnu::noinline]] bool receive_and_reduce(const Step& step) noexcept;
    [[gnu::noinline]] bool copy(const Step& step) noexcept;
    [[gnu::noinline]] void copy_with_device(const Step& step) noexcept;
    [[gnu::always_inline]] bool reduce(const Step& step) noexcept;
    [[gnu::noinline]] bool reduce_with_care(const Step& step) noexcept;

    void absorb(std::size_t offset, Bytes data) noexcept override;
    void combine_in_mode(const std::byte* in, std::byte* in_out, std::size_t size) noexcept;
    void run_programs_code() noexcept;
    static void on_handover(Completion& handover) noexcept;

    [[gnu::always_inline]] Part& describe(Part& part, int rank,
                                          const Payload& payload) const noexcept;
    /// Counts a part as under way, for the present step.
    Part& adopt(Part& part) noexcept;
    /// Takes back the parts that have ended.
    [[gnu::always_inline]] void reap() noexcept {
        while (Completion* part = ended.pop()) {
            take_back(static_cast<Part&>(*part));
        }
    }
    void take_back(Part& part) noexcept;
    /// Notes the outcome of a part that is over.
    [[gnu::always_inline]] void check(const Part& part) noexcept;
    void note(matching::Outcome found) noexcept {
        outcome = outcome == matching::Outcome::done ? found : outcome;
    }
    /// Whether a step may simply use the bytes at that place.
    [[nodiscard]] bool is_plain(Place place) const noexcept {
        return outcome == matching::Outcome::done && operands[place.operand].is_plain();
    }
    [[nodiscard]] bool is_first_destination(int rank) const noexcept {
        return !running_->destinations.empty() && running_->destinations.front() == rank;
    }
    [[nodiscard]] bool may_absorb() const noexcept {
        return arithmetic == Arithmetic::unaligned && outcome == matching::Outcome::done &&
               !host_scratch_ && !is_voting();
    }
    [[nodiscard]] std::byte* address_of(Place place) const noexcept {
        assert(operands[place.operand].layout == nullptr);
        return operands[place.operand].base + place.offset;
    }
    [[nodiscard, gnu::always_inline]] Payload payload_at(Place place,
                                                         std::size_t size) const noexcept {
        return operands[place.operand].part(place.offset, size);
    }

    // These are in operation_on_device.cpp.
    [[nodiscard]] bool is_voting() const noexcept {
        return choice && running_ == choice->ballot.get();
    }
    void follow_kernels() noexcept;
    bool kernels_have_run() noexcept;
    void start_ballot() noexcept;
    /// Returns false while the next plan is waiting for the kernel, or for memory.
    bool end_ballot() noexcept;

    Copier::Done begin_device_step() noexcept;
    void work_on_device(const Step& step) noexcept;
    void expect_term(const Step& step, const Payload& landing) noexcept;
    void reduce_from_peers() noexcept;
    void leave_device() noexcept;

    matching::Matcher& matcher_;
    const Plan* running_ = nullptr;
    const Step* next_ = nullptr;
    std::size_t copied_ = 0;        // of that step
    bool is_absorbing_ = false;     // that step's receive has been started
    bool has_absorbed_ = false;     // and its data has been reduced where it lay
    bool is_with_program_ = false;  // that step is the program's code, which is running or due to
    bool follows_kernels_ = false;
    bool has_met_ = false;
    bool is_starting_ = false;             // start() is advancing it, and not progress
    std::optional<FloatMode> float_mode_;  // of the thread that started it, once that has left
    std::optional<Payload> host_scratch_;  // while the scratch memory is a device's
    std::size_t device_steps_ = 0;         // copies and reductions that are under way there
    std::unique_ptr<std::byte, Free> scratch_;
    std::size_t receives_ = 0;  // among the messages
    List<Part, 1> messages_;
    List<Part, 1> copies_;
    Recycler<Part> parts_;
    Part* spare_receive_ = nullptr;  // which has not been given this task yet
    std::vector<int> readers_;
    Handover handover_{{on_handover}, this};
    PeerTerms terms_;
};

}  // namespace vrdma::coll
