#include "unit/world.hpp"

namespace vrdma::test {
namespace {

constexpr std::size_t guard_size = 32;
constexpr std::byte untouched{0x5a};
constexpr std::size_t row_size = 7;
constexpr std::size_t row_stride = 9;

const Layout& layout_with_gaps() {
    static const Layout layout = [] {
        Layout row;
        row.add(0, row_size);
        return std::move(row).repeated(row_stride);
    }();
    return layout;
}

}  // namespace

Post::Post(std::size_t size, Style style)
    : buffer(style.place, (style.packed ? size / row_size * row_stride : size) + guard_size) {
    payload = {buffer.data(), size, style.packed && size > 0 ? &layout_with_gaps() : nullptr};
    buffer.write(0, image(0, 0));
    notify = [](Completion& completion) noexcept {
        EXPECT_FALSE(static_cast<Post&>(completion).ended.exchange(true)) << "it ends twice";
    };
}

std::vector<std::byte> Post::image(std::size_t size, std::uint64_t seed) const {
    std::vector<std::byte> pattern(size);
    bench::fill_pattern(pattern, seed);
    std::vector<std::byte> all(buffer.size(), untouched);
    const std::size_t row = payload.layout != nullptr ? row_size : size;
    for (std::size_t done = 0; done < size; done += row) {
        std::memcpy(&all[done / row * row_stride], &pattern[done], std::min(row, size - done));
    }
    return all;
}

void Post::fill(std::uint64_t seed) {
    buffer.write(0, image(payload.size, seed));
}

testing::AssertionResult Post::holds(std::size_t size, std::uint64_t seed) const {
    if (!ended || status.size != size) {
        return testing::AssertionFailure() << "it has not ended with " << size << " bytes";
    }
    std::vector<std::byte> found(buffer.size());
    buffer.read(0, found);
    if (std::memcmp(found.data(), image(size, seed).data(), found.size()) != 0) {
        return testing::AssertionFailure() << "a byte in or around message " << seed << " is wrong";
    }
    return testing::AssertionSuccess();
}

class World::Everyone final : public matching::Group {
  public:
    Everyone(World& world, int me) : world_(world), me_(me) {}

    [[nodiscard]] int size() const noexcept override {
        return static_cast<int>(world_.addresses_.size());
    }
    [[nodiscard]] PeerId peer_id(int rank) const noexcept override { return rank + 1; }
    [[nodiscard]] std::string name() const override { return "everyone"; }
    Peer* find_peer(int rank) noexcept override {
        Transport& transport = world_[me_].rank.transport;
        Peer* peer = transport.add_peer(peer_id(rank), encode(world_.addresses_[rank]));
        tcp::TcpLane* tcp = transport.lanes().tcp();
        return peer != nullptr || tcp == nullptr ? peer : tcp->find(peer_id(rank));
    }
    [[nodiscard]] bool returns_errors() const noexcept override {
        return world_[me_].returns_errors;
    }
    [[nodiscard]] std::uint32_t epoch() const noexcept override { return 0; }
    void mark_revoked() noexcept override {}

  private:
    World& world_;
    int me_;
};

World::Member::Member(PeerId id, const Settings& settings, bool has_gpu)
    : rank(id, settings, {.load_cuda = has_gpu, .warn = nullptr}) {}

Post& World::Member::prepare(Pattern pattern, std::size_t size, Style style) {
    const std::scoped_lock guard(posts_mutex);
    Post& post = posts.emplace_back(size, style);
    post.context = contexts.at(style.communicator);
    post.rank = pattern.source;
    post.tag = pattern.tag;
    post.synchronous = style.synchronous;
    post.blocking = style.blocking;
    if (size > 0 && style.place == Place::device) {
        post.payload.device = rank.transport.locate(post.buffer.data());
    }
    return post;
}

Post& World::Member::send(int to, int tag, std::size_t size, std::uint64_t seed, Style style) {
    Post& post = prepare({to, tag}, size, style);
    post.fill(seed);
    const Haste haste = style.blocking ? Haste::at_once : Haste::nonblocking;
    if (post.payload.device == nullptr && !style.synchronous &&
        ((post.payload.is_plain() &&
          matcher.send_short(*post.context, to, tag, {post.payload.base, size}, haste)) ||
         matcher.send_now(*post.context, to, tag, post.payload, {haste}))) {
        post.ended = true;
    } else {
        matcher.send(post);
    }
    return post;
}

Post& World::Member::receive(Pattern pattern, std::size_t size, Style style) {
    Post& post = prepare(pattern, size, style);
    if (style.blocking && post.payload.is_plain()) {
        const auto take = [&](matching::MatchTag tag, Bytes data) {
            if (data.size() <= size) {
                post.payload.unpack(0, data);
                post.status = {pattern.source, tag, data.size()};
                post.ended = true;
            }
            return post.ended.load();
        };
        const std::scoped_lock guard(rank.transport.lock());
        if (matcher.receive_now(*post.context, pattern, {post.payload.base, size}, false, false,
                                take)) {
            return post;
        }
    }
    matcher.receive(post);
    if (style.blocking) {
        const std::scoped_lock guard(rank.transport.lock());
        matcher.poll(post, false);
        matcher.transport().run_completions();
    }
    return post;
}

matching::Probe World::Member::probe(Pattern pattern, Style style,
                                     matching::Message::Owner* claimed) {
    matching::Probe probe{*contexts.at(style.communicator), pattern, style.blocking, claimed};
    matcher.probe(probe);
    return probe;
}

void World::Member::wait(const Post& post) {
    const std::scoped_lock guard(rank.transport.lock());
    rank.transport.wait(Awaited::transport, [&] { return post.ended.load(); });
}

World::World(int size, Settings settings, bool has_gpu) {
    settings.self_lane = true;
    for (int rank = 0; rank < size; ++rank) {
        members_.emplace_back(std::in_place, rank + 1, settings, has_gpu);
        addresses_.push_back((*this)[rank].rank.transport.lanes().address());
        for (std::size_t communicator = 0; communicator < communicators; ++communicator) {
            open(rank, communicator);
        }
        for (int other = 0; other < rank && !settings.shm_lane && !settings.verbs_lane; ++other) {
            (*this)[rank].rank.add_socket((*this)[other].rank);
            (*this)[other].rank.add_socket((*this)[rank].rank);
        }
    }
}

void World::open(int rank, std::size_t communicator) {
    const bool named = communicator == communicators - 1;
    Member& member = (*this)[rank];
    member.contexts.at(communicator) =
        &member.matcher.open(communicator + (named ? rank : 0),
                             named ? std::optional(matching::GlobalName{7, 9}) : std::nullopt, rank,
                             std::make_unique<Everyone>(*this, rank));
}

void World::close(int rank, std::size_t communicator) {
    Member& member = (*this)[rank];
    member.matcher.close(*std::exchange(member.contexts.at(communicator), nullptr));
}

void World::finalize(int rank) {
    (*this)[rank].matcher.flush();
    members_.at(rank).reset();
}

testing::AssertionResult World::run(const std::function<bool()>& done) {
    return test::run({}, [&] {
        for (std::optional<Member>& member : members_) {
            if (member) {
                member->rank.progress_others();
                member->rank.transport.progress();
            }
        }
        return done();
    });
}

void World::flush(int from, int to) {
    constexpr int tag = -99;
    (*this)[from].send(to, tag, 0, 0);
    ASSERT_TRUE(finish((*this)[to].receive({from, tag}, 0)));
}

}  // namespace vrdma::test
