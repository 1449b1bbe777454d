// What a short message on one node may not do. This program counts allocations, so it is built
// apart from those that run under sanitizers.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "unit/world.hpp"

namespace {
std::atomic<std::size_t> allocations = 0;
}

[[gnu::noinline]] void* operator new(std::size_t size) {
    ++allocations;
    return std::malloc(size);
}

[[gnu::noinline]] void operator delete(void* block) noexcept {
    std::free(block);
}

[[gnu::noinline]] void operator delete(void* block, std::size_t /*size*/) noexcept {
    std::free(block);
}

namespace vrdma::test {
namespace {

/// From now on, a system call kills the process, unless it is to exit or to read the clock. Most
/// machines need no call for the clock, but the kernel's strict mode would forbid their way too.
bool forbid_system_calls() {
    std::array<sock_filter, 5> filter{{
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    }};
    const sock_fprog program{filter.size(), filter.data()};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

/// Otherwise a rank that polls in vain now and then offers its core to others.
Settings spinning() {
    Settings settings = settings_for("shm");
    settings.spin = true;
    return settings;
}

/// Exits with 0 if nothing was allocated. A system call gets it killed.
[[noreturn]] void exchange_under_watch() {
    Pair pair(spinning(), {.load_cuda = false, .warn = nullptr});
    pair.connect();
    int arrived = 0;
    pair.b.on_receive = [&](Peer& /*from*/, Bytes /*message*/) { ++arrived; };
    const std::array<std::byte, 22> message{};
    constexpr int rounds = 10'000;

    allocations = 0;
    const bool watched = forbid_system_calls();
    for (int round = 0; round < rounds; ++round) {
        if (!BtlFace(pair.a.transport).try_send(pair.a_to_b, user_tag, message, {})) {
            pair.a.send(pair.a_to_b, message.size(), 0);
        }
        pair.a.send(pair.a_to_b, round % (16 * kib), 0);
        pair.a.transport.progress();
        pair.b.transport.progress();
    }
    syscall(SYS_exit, watched && arrived == 2 * rounds && allocations == 0 ? 0 : 1);
    std::abort();
}

TEST(ShortPath, MakesNoAllocationAndNoSystemCall) {
    EXPECT_EXIT(exchange_under_watch(), testing::ExitedWithCode(0), "");
}

/// The same, through the matching layer.
[[noreturn]] void match_under_watch() {
    World world(2, spinning());
    world.flush(0, 1);
    world.flush(1, 0);
    Post& post = world[1].prepare({0, 0}, 2 * kib, {});
    std::array<std::byte, 2 * kib> message{};
    matching::Context& out = *world[0].contexts[0];
    constexpr int rounds = 10'000;  // enough for credit to be returned

    allocations = 0;
    bool right = forbid_system_calls();
    for (int round = 0; round < rounds; ++round) {
        const Bytes data = Bytes(message).first(round % message.size());
        world[1].matcher.receive(post);
        right &= world[0].matcher.send_short(out, 1, 0, data, Haste::at_once) ||
                 world[0].matcher.send_now(out, 1, 0, Payload::of(data));
        world[1].rank.transport.progress();
        world[0].rank.transport.progress();
        right &= post.ended.exchange(false) && post.status.size == data.size();
    }
    syscall(SYS_exit, right && allocations == 0 ? 0 : 1);
    std::abort();
}

TEST(ShortPath, NorDoesMatching) {
    EXPECT_EXIT(match_under_watch(), testing::ExitedWithCode(0), "");
}

TEST(ShortPath, MessagesThatComeEarlyUseTheMemoryOfEarlierOnes) {
    World world(2, spinning());
    world.flush(0, 1);
    constexpr int burst = 6;
    for (const auto& [size, is_new] : std::initializer_list<std::pair<std::size_t, bool>>{
             {8, true}, {8, false}, {3000, true}, {2000, false}, {8, false}}) {
        for (int tag = 0; tag < burst; ++tag) {
            world[0].send(1, tag, size, size + tag);
        }
        allocations = 0;
        world[1].rank.transport.progress();
        EXPECT_EQ(allocations, is_new ? burst : 0) << size;
        for (int tag = burst - 1; tag >= 0; --tag) {
            EXPECT_TRUE(world[1].receive({0, tag}, size).holds(size, size + tag));
        }
    }
}

long page_faults() {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt;
}

TEST(ShortPath, TakesNoPageFaultsOnTheFirstLapOfARing) {
    Pair pair(settings_for("shm"), {.load_cuda = false, .warn = nullptr});
    pair.connect();
    int arrived = 0;
    pair.b.on_receive = [&](Peer& /*from*/, Bytes /*message*/) { ++arrived; };
    constexpr int rounds = 8192;  // 64 pages, in each rank's view

    const long before = page_faults();
    for (int round = 0; round < rounds; ++round) {
        pair.a.send(pair.a_to_b, 8, 0);
        pair.b.transport.progress();
    }
    EXPECT_LT(page_faults() - before, 16);
    EXPECT_EQ(arrived, rounds);
}

}  // namespace
}  // namespace vrdma::test
