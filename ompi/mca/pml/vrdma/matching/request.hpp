// A send or a receive, as the matching layer's caller hands it over.
#pragma once

#include "core/list.hpp"
#include "datatypes/payload.hpp"
#include "engine/protocol.hpp"
#include "matching/messages.hpp"

namespace vrdma::matching {

inline constexpr int any_source = -1;
/// Matches no negative tag: those belong to collectives.
inline constexpr int any_tag = -1;

enum class Outcome : std::uint8_t { done, truncated, cancelled, failed, revoked };

/// What a receive or a probe has found.
struct Status {
    int source = any_source;
    MatchTag tag = any_tag;
    std::size_t size = 0;
};

struct Context;

/// The host's copy of a short send's device data. It is shared, because the copier may hold it
/// after the request has ended.
struct Fetched {
    Result result = Result::pending;
    std::vector<std::byte> bytes;
};

/// Work that is made of sends and receives, such as a collective operation. It goes on under the
/// lock, on whichever thread makes progress. It is linked while it waits for its turn.
class Task : public Link<0> {
  public:
    /// Called once one of the task's requests has ended, or it has asked to be resumed. Returns
    /// false if it could do nothing. It may look for each further message up to `spins` times.
    virtual bool advance(unsigned spins) noexcept = 0;
    /// For the report, such as "a broadcast".
    [[nodiscard]] virtual const char* name() const noexcept = 0;

    Queue<Completion> ended;  // its requests, for it to take
    /// The size of the whole task. All of its long messages within the node take one path, which is
    /// chosen by this size.
    std::size_t bulk = 0;
    std::optional<ShmPath> path;
    bool is_reduction = false;

  protected:
    ~Task() = default;
};

/// The caller fills in the first group of members and Completion::notify, and leaves the request
/// alone until it is notified.
struct Request : Completion, Link<0> {
    Context* context = nullptr;
    int rank = 0;
    MatchTag tag = 0;
    Payload payload;
    bool synchronous = false;
    bool blocking = false;  // the caller stays in MPI until it has ended
    Task* task = nullptr;   // which then gets it back, in place of a call to notify()

    bool is_send = false;
    bool is_deferred = false;  // a send that is out of credit, and has yet to be asked for its data
    Outcome outcome = Outcome::done;
    Status status;  // of a receive, with the size that it took

    /// The place of a posted receive in the order of posting, once it is in the index; else 0.
    std::uint64_t sequence = 0;
    std::uint32_t first_seen = 0;      // by the report's observer; 0 until then
    std::shared_ptr<Fetched> fetched;  // once that copy has begun

    /// A task's requests do not, as the task has waited for the kernels itself.
    [[nodiscard]] bool follows_kernels() const noexcept {
        return payload.device != nullptr && task == nullptr;
    }
};

}  // namespace vrdma::matching
