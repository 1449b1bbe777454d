// The objects behind the stand-in's handles. One mutex covers them all.
#pragma once

#include <chrono>
#include <cstddef>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "doubles/libibverbs/fabric.hpp"

namespace fabric {

using Clock = std::chrono::steady_clock;

struct Context;
struct Qp;

struct Mr : ibv_mr {
    unsigned access;
    std::uint64_t iova;
};

struct Device : ibv_device {
    Nic nic;
    Link link = Link::up;
    Traffic traffic{};
    std::set<Context*> contexts;
    std::map<std::uint32_t, Qp*> qps;
    std::map<std::uint32_t, Mr*> mrs;
};

struct Context : verbs_context {
    Device* device;
    std::deque<ibv_async_event> events;
    int users = 0;
};

struct Pd : ibv_pd {
    int users = 0;
};

struct Channel : ibv_comp_channel {
    ibv_cq* queue = nullptr;
};

struct Cq : ibv_cq {
    struct Entry {
        ibv_wc completion;
        Qp* qp;
        unsigned frees;  // entries of the send queue
    };
    std::deque<Entry> entries;
    bool armed = false;
    bool moves_the_wire = false;
    int users = 0;
};

struct Receive {
    std::uint64_t id;
    ibv_sge piece;
};

struct Srq : ibv_srq {
    std::size_t capacity;
    std::list<Receive> receives;
    int users = 0;
};

struct Ah : ibv_ah {
    ibv_ah_attr path;
};

struct Request {
    ibv_send_wr work;
    ibv_sge piece;
    std::vector<std::byte> copy;  // of inline data
    bool executed = false;
    std::optional<Clock::time_point> unanswered_since{};
};

struct Qp : ibv_qp {
    Device* device;
    ibv_qp_init_attr shape;
    ibv_qp_attr attributes{};
    std::list<Request> requests;
    std::list<Receive> receives;
    unsigned occupied = 0;
    unsigned unsignalled = 0;
};

/// A write that a silent link has swallowed for now.
struct Straggler {
    Device* from;
    Device* to;
    std::uint32_t qp;
    Request request;
};

struct Model {
    std::recursive_mutex mutex;
    std::deque<Device> devices;
    std::deque<std::vector<ibv_device*>> nodes;
    std::set<Qp*> busy;
    std::list<Straggler> stragglers;
    std::uint32_t numbers = 1;  // for keys and queue pairs
    unsigned calls_to_failure = 0;
};

extern Model& model;

inline Context& context_of(ibv_context* context) {
    return static_cast<Context&>(*verbs_get_ctx(context));
}

void require(bool kept, const char* rule);

/// Holds the mutex for a call, and says whether the call is to fail, with errno set.
class Call {
  public:
    explicit Call(ibv_context* context);
    [[nodiscard]] bool fails() const { return fails_; }

  private:
    std::scoped_lock<std::recursive_mutex> lock_{model.mutex};
    bool fails_;
};

void install_data_path(ibv_context_ops& ops);
/// Into the error state, flushing what it holds.
void break_down(Qp& qp);
void release_stragglers();
void check_path(const Device& device, const ibv_ah_attr& path);

}  // namespace fabric
