// A transport with callbacks of the tests' own, so that several ranks can live in one
// process.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <functional>

#include "bench/buffer.hpp"
#include "engine/faces.hpp"

namespace vrdma::test {

using bench::Buffer;
using bench::Place;

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = kib * kib;
inline constexpr Tag user_tag = 0x41;

struct Operation : Transfer {
    std::uint64_t old_word = 0;
    std::atomic<bool> reported = false;
};

class Rank final : public TransportCallbacks {
  public:
    Rank(PeerId its_id, const Settings& settings, cuda_reg::Options options = {});

    Rank(const Rank&) = delete;
    Rank& operator=(const Rank&) = delete;
    ~Rank() { transport.stop_background(); }

    Peer& meet(Rank& other);
    /// Joins the two on the tcp lane, by a socket that is a queue in memory.
    void add_socket(Rank& other);
    /// Delivers what has come by such sockets, as Open MPI's progress would.
    void progress_others() noexcept override;
    /// Sends the pattern of `seed`, straight into the lane if it can, as Open MPI does.
    void send(Peer& to, std::size_t size, std::uint64_t seed);
    Memory& expose(Peer& to, Buffer& buffer, Access access);
    /// Moves all of `mine`. Only the handle and the address of `theirs` are used.
    Operation& start(Direction direction, Peer& peer, Memory& mine, const Memory& theirs);
    /// On the first word of `theirs`.
    Operation& start(Atomic atomic, Peer& peer, const Memory& theirs);
    /// Whether its failures include one on `topic`.
    [[nodiscard]] bool failed_with(std::string_view topic) const;

    const PeerId id;
    bool can_pin = true;
    bool keeps_pins = true;                        // so it says
    std::function<void(Peer&, Bytes)> on_receive;  // in place of filling `inbox`
    /// If this is set, it stands for an Open MPI that has been told to yield when it is idle.
    std::function<void()> on_progress_others;
    std::vector<std::vector<std::byte>> inbox;
    std::atomic<std::size_t> unsent = 0;
    std::atomic<std::size_t> undelivered = 0;
    std::atomic<std::size_t> unfinished = 0;
    std::vector<std::pair<Notice, Peer*>> failures;
    std::vector<Notice> warnings;

    Counters counters;
    cuda_reg::Registry registry;

  private:
    class Socket;

    [[nodiscard]] bool others_need_polling() const noexcept override {
        return transport.lanes().tcp() != nullptr;
    }
    [[nodiscard]] bool yields_when_idle() const noexcept override {
        return on_progress_others != nullptr;
    }
    void receive(Peer& from, Tag tag, Bytes message) noexcept override;
    void sent(Fragment& fragment) noexcept override;
    void transferred(Transfer& transfer) noexcept override {
        static_cast<Operation&>(transfer).reported = true;
        --unfinished;
    }
    void fail(const Notice& why, Peer* culprit) noexcept override {
        failures.emplace_back(why, culprit);
    }
    void warn(const Notice& notice) noexcept override { warnings.push_back(notice); }
    void log(const std::string& /*line*/) noexcept override {}
    void trace(const Peer& /*peer*/, const std::string& /*step*/,
               std::chrono::system_clock::time_point /*time*/) noexcept override {}
    bool will_keep(const void* /*base*/, std::size_t /*size*/) noexcept override {
        return keeps_pins;
    }
    Entry acquire(void* base, std::size_t size, Access access, RailSet rails) noexcept override;
    void release(Entry entry) noexcept override { *static_cast<cuda_reg::Pin*>(entry.token) = {}; }

    Operation& prepare(Direction direction, Peer& peer, const Memory& theirs);
    template <typename T>
    T& add_to(std::deque<T>& list) {
        const std::scoped_lock lock(mutex_);
        return list.emplace_back();
    }

    std::mutex mutex_;
    std::deque<std::vector<std::byte>> packets_;
    std::deque<Fragment> fragments_;
    std::deque<Operation> operations_;

  public:
    Transport transport;

  private:
    std::deque<cuda_reg::Pin> pins_;  // gone before the transport's protection domains
};

/// Drives the ranks until `done`, and fails if that takes far longer than it could need.
testing::AssertionResult run(std::initializer_list<Rank*> ranks, const std::function<bool()>& done);

/// Whether `message` is what Rank::send() sent with these arguments.
testing::AssertionResult is_message(Bytes message, std::size_t size, std::uint64_t seed);

/// The defaults, with device memory staged, no background thread, and only the named lane: self,
/// shm, shm_without_cma, verbs or tcp.
Settings settings_for(std::string_view lane);

/// Two ranks that have met. On the self lane they are one and the same.
struct Pair {
    explicit Pair(const Settings& settings, const cuda_reg::Options& options = {});

    testing::AssertionResult run(const std::function<bool()>& done) {
        return test::run({&a, &b}, done);
    }
    /// Has a message go each way.
    void connect();
    /// Until no transfer is unfinished and no bounce buffer is held.
    testing::AssertionResult settle();
    /// Has `b` get or put all of `from` into `to`, and returns how that ended.
    Result move(Direction direction, Buffer& from, Buffer& to);

    Rank a;
    std::optional<Rank> other;
    Rank& b;
    Peer& a_to_b;
    Peer& b_to_a;
};

/// For suites that run on every lane. Names end in the lane, by which test/run picks them.
class EveryLane : public testing::TestWithParam<const char*> {
  protected:
    Settings settings = settings_for(GetParam());
};

inline const auto every_lane = testing::Values("self", "shm", "shm_without_cma", "verbs");

inline std::string lane_name(const testing::TestParamInfo<const char*>& info) {
    return info.param;
}

inline constexpr std::array every_make{Processor::Make::other, Processor::Make::amd,
                                       Processor::Make::amd_from_zen_5};

/// While this lives, vrdma makes its choices for that make of processor.
class ProcessorAs {
  public:
    explicit ProcessorAs(Processor::Make make)
        : usual_(std::exchange(processor, Processor::of(make))) {}
    ProcessorAs(const ProcessorAs&) = delete;
    ProcessorAs& operator=(const ProcessorAs&) = delete;
    ~ProcessorAs() { processor = usual_; }

  private:
    Processor usual_;
};

/// The same on each run, unless VRDMA_TEST_SEED says otherwise.
std::mt19937_64 seeded_random();

}  // namespace vrdma::test
