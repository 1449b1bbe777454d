#include "unit/world.hpp"

namespace vrdma::test {
namespace {

constexpr std::size_t guard_size = 32;
constexpr std::byte untouched{0x5a};
constexpr std::size_t element = 7;

}  // namespace

Post::Post(std::size_t size, bool packed) : bytes(size + guard_size, untouched) {
    payload = packed && size > 0 ? matching::Payload{nullptr, size, this}
                                 : matching::Payload{bytes.data(), size};
    notify = [](Completion& completion) noexcept {
        EXPECT_FALSE(static_cast<Post&>(completion).ended.exchange(true)) << "it ends twice";
    };
}

const Layout& Post::layout() noexcept {
    layout_.clear();
    layout_.add(bytes.data(), payload.size);
    return layout_;
}

std::size_t Post::pack(std::span<std::byte> room) noexcept {
    const std::size_t left = payload.size - position_;
    const std::size_t size = room.size() >= left ? left : room.size() / element * element;
    std::copy_n(&bytes[position_], size, room.data());
    position_ += size;
    return size;
}

void Post::unpack(Bytes data) noexcept {
    std::copy_n(data.data(), data.size(), &bytes[position_]);
    position_ += data.size();
}

testing::AssertionResult Post::holds(std::size_t size, std::uint64_t seed) const {
    if (!ended || status.size != size) {
        return testing::AssertionFailure() << "it has not ended with " << size << " bytes";
    }
    if (!std::ranges::all_of(Bytes(bytes).subspan(size),
                             [](std::byte byte) { return byte == untouched; })) {
        return testing::AssertionFailure() << "a byte past the message's end has changed";
    }
    return is_message(Bytes(bytes).first(size), size, seed);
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
        return world_[me_].rank.transport.add_peer(peer_id(rank), encode(world_.addresses_[rank]));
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

World::Member::Member(PeerId id, const Settings& settings)
    : rank(id, settings, {.load_cuda = false, .warn = nullptr}) {}

Post& World::Member::prepare(Pattern pattern, std::size_t size, Style style) {
    const std::scoped_lock guard(posts_mutex);
    Post& post = posts.emplace_back(size, style.packed);
    post.context = contexts.at(style.communicator);
    post.rank = pattern.source;
    post.tag = pattern.tag;
    post.synchronous = style.synchronous;
    post.blocking = style.blocking;
    return post;
}

Post& World::Member::send(int to, int tag, std::size_t size, std::uint64_t seed, Style style) {
    Post& post = prepare({to, tag}, size, style);
    const auto data = std::span(post.bytes).first(size);
    bench::fill_pattern(data, seed);
    if (!style.packed && !style.synchronous && matcher.send_now(*post.context, to, tag, data)) {
        post.ended = true;
    } else {
        matcher.send(post);
    }
    return post;
}

Post& World::Member::receive(Pattern pattern, std::size_t size, Style style) {
    Post& post = prepare(pattern, size, style);
    if (style.blocking && !style.packed &&
        matcher.receive_now(*post.context, pattern, {post.bytes.data(), size}, 1, post.status)) {
        post.ended = true;
    } else {
        matcher.receive(post);
    }
    return post;
}

World::World(int size, Settings settings) {
    settings.self_lane = true;
    for (int rank = 0; rank < size; ++rank) {
        members_.emplace_back(std::in_place, rank + 1, settings);
        addresses_.push_back((*this)[rank].rank.transport.lanes().address());
        for (std::size_t communicator = 0; communicator < communicators; ++communicator) {
            open(rank, communicator);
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
    return test::run({&members_.front()->rank}, [&] {
        for (std::optional<Member>& member : members_) {
            if (member) {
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
