// Carries out a plan as sends and receives of the matching layer. Whichever thread makes progress
// advances it, the background thread included. It knows nothing of Open MPI.
//
// A long reduction begins with a ballot on whether all operands are on GPUs, because each rank
// chooses its own memory and all must agree on the segments. If they are, its plan has larger
// segments, whose reductions are launches.
#pragma once

#include <cassert>

#include "core/float_mode.hpp"
#include "matching/matcher.hpp"
#include "ompi/mca/coll/vrdma/plans/plan.hpp"

namespace vrdma::coll {

/// A long reduction is cut more coarsely if every rank has its operands on a device, which the
/// ranks first find out by a ballot. The two plans for that case send the same messages and give
/// the same bits, so each rank takes the one that it can.
struct Choice {
    Plan ballot;
    /// The rest is set only on a rank that votes for the device.
    std::optional<cuda_reg::Reduction> reduction;
    cuda_reg::GpuContext* device = nullptr;
    Plan on_device;
    Plan staged;
};

/// The caller fills in the first group of public members and Completion::notify, and leaves the
/// operation alone until it ends. It may then be started again.
class Operation : public Completion, matching::Task {
  public:
    explicit Operation(matching::Matcher& matcher) : matcher_(matcher) {}
    Operation(const Operation&) = delete;
    Operation& operator=(const Operation&) = delete;

    /// Goes back to the first step of the plan.
    void rewind() noexcept {
        assert(under_way_.empty() && !operands.empty());
        use(*plan);
        outcome = is_mismatched ? matching::Outcome::truncated : matching::Outcome::done;
    }
    /// Starts it, after rewind() or start_directly(). Returns true if it has ended already.
    /// Otherwise it is notified when it has. A blocking one looks for each message for a while,
    /// before it leaves that to progress.
    bool go_on() noexcept;
    /// Whether it may end with no request for any message, if each of them comes in time.
    [[nodiscard]] bool is_direct() const noexcept {
        return has_plain_operands && choice == nullptr && plan->longest_step <= longest_direct_step;
    }
    /// Runs such an operation again, after a run that has succeeded. Returns false if steps are
    /// left for go_on(). The caller holds the lock exactly once.
    bool start_directly() noexcept {
        assert(is_direct() && running_ == plan && outcome == matching::Outcome::done);
        next_ = 0;
        return run_directly();
    }
    /// The oldest send or receive that is under way, or null. The caller holds the lock.
    [[nodiscard]] matching::Request* blocked_on() const noexcept { return under_way_.front(); }

    /// Frees the scratch memory, which is otherwise kept from one start to the next.
    void free_scratch() noexcept;

    const Plan* plan = nullptr;
    const Choice* choice = nullptr;  // which may put another in its place
    /// The operands, by their numbers in the plan. The first is the scratch memory, which rewind()
    /// sets.
    std::vector<Payload> operands{output.operand + 1};
    bool has_plain_operands = true;  // all are host memory without gaps
    matching::Context* context = nullptr;
    /// The same on all ranks, and on no other operation that is under way in that context.
    matching::MatchTag tag = 0;
    bool blocking = false;
    /// The operands are not of the sizes that the plan needs. It then fails, on all ranks.
    bool is_mismatched = false;

    matching::Outcome outcome = matching::Outcome::done;

  protected:
    ~Operation() = default;

    /// The reduction, on so many bytes. It may be called on any thread.
    virtual void combine(const std::byte* in, std::byte* in_out, std::size_t size) noexcept = 0;

  private:
    /// About the longest message that goes through a ring in one piece.
    static constexpr std::size_t longest_direct_step = std::size_t{16} << 10U;

    /// A send or a receive. Copies that involve a device are messages from this rank to itself.
    struct Part : matching::Request, Link<1> {
        bool is_copy = false;
    };
    struct Free {
        void operator()(std::byte* memory) const noexcept { std::free(memory); }
    };

    [[gnu::noinline]] void grow_scratch() noexcept;
    /// Starts on the first step of that plan.
    void use(const Plan& next) noexcept {
        running_ = &next;
        next_ = 0;
        if (next.scratch_size > operands.front().size) [[unlikely]] {
            grow_scratch();
        }
    }
    /// The short path: takes steps for as long as each ends at once. True if those were all.
    bool run_directly() noexcept;
    /// Does the set-up that only a program's thread can do, because the background thread may take
    /// the later steps.
    [[gnu::noinline]] void prepare_for_progress() noexcept;
    bool advance() noexcept override;
    /// Takes as many steps as it can, and returns whether it has ended.
    bool run() noexcept;
    /// Returns whether all of the running plan's steps have ended.
    bool run_plan() noexcept;
    bool kernels_have_run() noexcept;
    void reduce(const Step& step) noexcept;
    void reap() noexcept;
    void note(matching::Outcome found) noexcept;
    [[nodiscard]] Payload payload_at(Place place, std::size_t size) const noexcept {
        return operands[place.operand].part(place.offset, size);
    }
    void send(const Step& step) noexcept;
    /// Returns whether the receive has ended already. Otherwise it is under way.
    [[gnu::always_inline]] bool receive(int rank, const Payload& room) noexcept;
    /// Notes the outcome of a part that is over.
    void check(const Part& part) noexcept;
    [[nodiscard]] matching::Manner manner() const noexcept {
        return {.is_exchange = running_->sends_whole, .is_sure_of_match = true};
    }
    void adopt(Part& part, bool is_copy) noexcept;
    /// Goes on with a copy for up to so many bytes, and returns how many the CPU has moved.
    std::size_t copy(const Step& step, std::size_t most) noexcept;
    Part& make_part(int rank, const Payload& payload, bool is_copy) noexcept;

    // These are in operation_on_device.cpp.
    [[nodiscard]] bool is_voting() const noexcept {
        return choice != nullptr && running_ == &choice->ballot;
    }
    void start_ballot() noexcept;
    /// Returns false while the next plan is waiting for the kernel, or for memory.
    bool end_ballot() noexcept;
    void work_on_device(const Step& step) noexcept;
    void leave_device() noexcept;

    matching::Matcher& matcher_;
    const Plan* running_ = nullptr;
    std::optional<Payload> host_scratch_;  // while the scratch memory is a device's
    std::size_t device_steps_ = 0;         // copies and reductions that are under way there
    std::unique_ptr<std::byte, Free> scratch_;
    std::size_t next_ = 0;    // step
    std::size_t copied_ = 0;  // of that step
    bool follows_kernels_ = false;
    bool in_progress_ = false;                    // which is advancing it, and does the polling
    FloatMode float_mode_ = FloatMode::standard;  // of the thread that started it
    std::size_t messages_ = 0;                    // parts under way that are no copies
    std::size_t receives_ = 0;                    // among those
    List<Part, 1> under_way_;
    Recycler<Part> parts_;
    Part* spare_receive_ = nullptr;  // which has not been given this task yet
};

}  // namespace vrdma::coll
