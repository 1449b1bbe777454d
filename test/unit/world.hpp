// Ranks in one process that each have a matching layer, and a few communicators of them all.
#pragma once

#include "matching/matcher.hpp"
#include "unit/rank.hpp"

namespace vrdma::test {

using matching::Outcome;
using matching::Pattern;

struct Style {
    std::size_t communicator = 0;
    bool packed = false;  // its buffer has gaps, between rows of 7 bytes
    bool synchronous = false;
    bool blocking = false;
    Place place = Place::host;
};

/// A request with a buffer of its own, which guard bytes follow.
class Post final : public matching::Request {
  public:
    Post(std::size_t size, Style style);

    /// Gives the buffer the pattern of `seed`.
    void fill(std::uint64_t seed);
    /// Whether it has ended with just the first `size` bytes of the pattern of `seed`.
    [[nodiscard]] testing::AssertionResult holds(std::size_t size, std::uint64_t seed) const;

    Buffer buffer;
    std::atomic<bool> ended = false;

  private:
    /// All of the buffer, with so many bytes of that pattern in their places.
    [[nodiscard]] std::vector<std::byte> image(std::size_t size, std::uint64_t seed) const;
};

class World {
  public:
    /// The last is known by name, and has another index on each rank.
    static constexpr std::size_t communicators = 3;

    struct Member {
        Member(PeerId id, const Settings& settings, bool has_gpu);

        /// Sends the pattern of `seed`.
        Post& send(int to, int tag, std::size_t size, std::uint64_t seed, Style style = {});
        Post& receive(Pattern pattern, std::size_t size, Style style = {});
        matching::Probe probe(Pattern pattern, Style style = {},
                              matching::Message::Owner* claimed = nullptr);
        /// As MPI_Wait: no other rank makes progress meanwhile.
        void wait(const Post& post);
        /// For the caller to start.
        Post& prepare(Pattern pattern, std::size_t size, Style style);

        std::deque<Post> posts;
        std::mutex posts_mutex;
        Rank rank;
        Post* blocked_on = nullptr;  // as if the rank were in MPI_Wait
        bool returns_errors = true;
        bool threaded = false;
        matching::Matcher matcher{
            rank.transport, 1, threaded, [this]() -> matching::Request* {
                return blocked_on != nullptr && !blocked_on->ended ? blocked_on : nullptr;
            }};
        std::array<matching::Context*, communicators> contexts{};
    };

    /// The ranks also have the self lane. If they have no other, sockets join them.
    World(int size, Settings settings, bool has_gpu = false);

    Member& operator[](int rank) { return *members_.at(rank); }
    /// Has the rank finalize, while the others make no progress.
    void finalize(int rank);
    void open(int rank, std::size_t communicator);
    void close(int rank, std::size_t communicator);

    testing::AssertionResult run(const std::function<bool()>& done);
    testing::AssertionResult finish(const Post& post) {
        return run([&] { return post.ended.load(); });
    }
    /// Returns once `to` has every envelope that `from` has sent it.
    void flush(int from, int to);

  private:
    class Everyone;

    std::deque<std::optional<Member>> members_;
    std::vector<Address> addresses_;
};

/// For suites that run between ranks. Names end in the lane, as with EveryLane.
inline const auto lanes_between_ranks = testing::Values("shm", "shm_without_cma", "verbs");

}  // namespace vrdma::test
