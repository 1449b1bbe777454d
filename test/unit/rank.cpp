#include "unit/rank.hpp"

#include <thread>

namespace vrdma::test {

Rank::Rank(PeerId its_id, const Settings& settings, cuda_reg::Options options)
    : id(its_id),
      registry(std::move(options)),
      transport(id, settings, registry, counters, *this) {}

Peer& Rank::meet(Rank& other) {
    Peer* peer = transport.add_peer(other.id, encode(other.transport.lanes().address()));
    if (peer == nullptr) {
        throw std::runtime_error("no lane between the ranks");
    }
    return *peer;
}

class Rank::Socket final : public tcp::Socket {
  public:
    explicit Socket(Rank& to) : to_(to) {}

    [[nodiscard]] std::size_t longest_packet() const noexcept override { return 64 * kib; }
    std::byte* reserve(std::size_t size) noexcept override {
        packet_.resize(size);
        return packet_.data();
    }
    bool send() noexcept override {
        const std::scoped_lock lock(to_.mutex_);
        to_.packets_.push_back(std::exchange(packet_, {}));
        return true;
    }
    bool put(std::uint64_t source, std::uint64_t target, std::size_t size) noexcept override {
        std::memcpy(from_wire(target), from_wire(source), size);
        return true;
    }
    [[nodiscard]] Parting parting() const noexcept override { return Parting::in_time; }

  private:
    Rank& to_;
    std::vector<std::byte> packet_;
};

void Rank::add_socket(Rank& other) {
    transport.add_peer(other.id, other.transport.lanes().address(),
                       std::make_unique<Socket>(other));
}

void Rank::progress_others() noexcept {
    if (on_progress_others) {
        on_progress_others();
    }
    tcp::TcpLane* lane = transport.lanes().tcp();
    std::unique_lock lock(mutex_);
    if (lane == nullptr || packets_.empty()) {
        return;
    }
    lock.unlock();
    const std::scoped_lock guard(transport.lock());
    lock.lock();
    const auto packets = std::exchange(packets_, {});
    lock.unlock();
    for (const Bytes packet : packets) {
        lane->on_packet(*lane->find(load<tcp::Header>(packet).from), packet);
    }
}

void Rank::send(Peer& to, std::size_t size, std::uint64_t seed) {
    const auto fill = [&](std::byte* room) { bench::fill_pattern({room, size}, seed); };
    if (BtlFace(transport).send_now(to, user_tag, size, fill)) {
        return;
    }
    Fragment& fragment = add_to(fragments_);
    BtlFace(transport).allocate_buffer(fragment, size);
    fill(fragment.data);
    fragment.peer = &to;
    fragment.tag = user_tag;
    ++unsent;
    if (BtlFace(transport).send(fragment)) {
        sent(fragment);
    }
}

void Rank::sent(Fragment& fragment) noexcept {
    --unsent;
    undelivered += fragment.delivered ? 0 : 1;
    BtlFace(transport).release_buffer(fragment);
}

void Rank::receive(Peer& from, Tag tag, Bytes message) noexcept {
    EXPECT_EQ(tag, user_tag);
    if (on_receive) {
        on_receive(from, message);
    } else {
        inbox.emplace_back(message.begin(), message.end());
    }
}

Memory& Rank::expose(Peer& to, Buffer& buffer, Access access) {
    return BtlFace(transport).register_memory(&to, buffer.data(), buffer.size(), access);
}

Operation& Rank::prepare(Direction direction, Peer& peer, const Memory& theirs) {
    Operation& operation = add_to(operations_);
    operation.direction = direction;
    operation.remote = to_wire(theirs.base);
    operation.handle = theirs.handle;
    operation.peer = &peer;
    ++unfinished;
    return operation;
}

Operation& Rank::start(Direction direction, Peer& peer, Memory& mine, const Memory& theirs) {
    Operation& operation = prepare(direction, peer, theirs);
    operation.local = mine.base;
    operation.size = mine.size;
    operation.memory = &mine;
    BtlFace(transport).start(operation);
    return operation;
}

Operation& Rank::start(Atomic atomic, Peer& peer, const Memory& theirs) {
    Operation& operation = prepare(Direction::atomic, peer, theirs);
    operation.local = reinterpret_cast<std::byte*>(&operation.old_word);
    operation.size = sizeof operation.old_word;
    operation.atomic = atomic;
    BtlFace(transport).start(operation);
    return operation;
}

bool Rank::failed_with(std::string_view topic) const {
    return std::ranges::any_of(failures,
                               [&](const auto& failure) { return failure.first.topic == topic; });
}

PinCache::Entry Rank::acquire(void* base, std::size_t size, Access access, RailSet rails) noexcept {
    cuda_reg::Pin& pin = pins_.emplace_back();
    if (can_pin) {
        pin = registry.pin(base, size, access, rails);
    }
    return {pin ? &pin : nullptr, &pin};
}

testing::AssertionResult run(std::initializer_list<Rank*> ranks,
                             const std::function<bool()>& done) {
    using Clock = std::chrono::steady_clock;  // which no test moves on
    const Clock::time_point deadline = Clock::now() + std::chrono::minutes(1);
    while (!done()) {
        int events = 0;
        for (Rank* rank : ranks) {
            events += rank->transport.progress();
        }
        if (events == 0) {
            std::this_thread::yield();
        }
        if (Clock::now() > deadline) {
            return testing::AssertionFailure() << "it hangs";
        }
    }
    return testing::AssertionSuccess();
}

testing::AssertionResult is_message(Bytes message, std::size_t size, std::uint64_t seed) {
    if (message.size() != size || bench::find_wrong_byte(message, seed)) {
        return testing::AssertionFailure()
               << "message " << seed << " should have " << size << " bytes; it has "
               << message.size() << ", or wrong ones";
    }
    return testing::AssertionSuccess();
}

Settings settings_for(std::string_view lane) {
    Settings settings = Settings::defaults();
    settings.self_lane = lane == "self";
    settings.shm_lane = lane.starts_with("shm");
    settings.shm_cma = lane == "shm";
    settings.verbs_lane = lane == "verbs";
    settings.job_ranks = 2;
    settings.cuda_ipc = settings.cuda_gdr = false;
    settings.background_progress = false;
    settings.receive_buffers = 64;       // pinning is slow in a guest
    settings.shm_ring_size = 256 * kib;  // for the tests that fill one
    return settings;
}

Pair::Pair(const Settings& settings, const cuda_reg::Options& options)
    : a(1, settings, options),
      b(settings.self_lane ? a : other.emplace(2, settings, options)),
      a_to_b(a.meet(b)),
      b_to_a(b.meet(a)) {}

void Pair::connect() {
    const std::size_t worth_a_connection = std::min(1300U, a_to_b.max_message);
    a.send(a_to_b, worth_a_connection, 0);
    b.send(b_to_a, worth_a_connection, 0);
    ASSERT_TRUE(run([&] { return !a.inbox.empty() && !b.inbox.empty(); }));
    // The first messages go as datagrams, until the connection is ready.
    ASSERT_TRUE(run([&] {
        return a.counters.datagrams == 0 || worth_a_connection < 1300 ||
               std::min(a.counters.connections, b.counters.connections) > 0;
    }));
    a.inbox.clear();
    b.inbox.clear();
}

testing::AssertionResult Pair::settle() {
    return run([this] {
        return a.unfinished + b.unfinished + a.counters.bounce_bytes + b.counters.bounce_bytes == 0;
    });
}

Result Pair::move(Direction direction, Buffer& from, Buffer& to) {
    const bool get = direction == Direction::read;
    Memory& theirs =
        a.expose(a_to_b, get ? from : to, get ? Access::remote_read : Access::remote_write);
    Memory& mine =
        b.expose(b_to_a, get ? to : from, get ? Access::local_write : Access::local_read);
    const Transfer& transfer = b.start(direction, b_to_a, mine, theirs);
    EXPECT_TRUE(settle());
    BtlFace(a.transport).deregister_memory(theirs);
    BtlFace(b.transport).deregister_memory(mine);
    return transfer.result;
}

std::mt19937_64 seeded_random() {
    const char* text = std::getenv("VRDMA_TEST_SEED");
    return std::mt19937_64(text != nullptr ? std::strtoull(text, nullptr, 10) : 1);
}

}  // namespace vrdma::test
