// Fetches the data of a deferred message before its receive is posted, as if it had come eagerly.
#pragma once

#include <list>

#include "matching/rendezvous.hpp"

namespace vrdma::matching {

class Prefetcher;

/// A receive of our own, into the heap.
struct Prefetch : Request {
    Prefetcher* owner = nullptr;
    std::list<Prefetch>::iterator place;
    std::vector<std::byte> data;
    bool has_ended = false;
    /// Set once the message has left its queue: to its receive, or to null if it was dropped.
    std::optional<Request*> receive;
};

class Prefetcher {
  public:
    Prefetcher(Channel& channel, Rendezvous& rendezvous)
        : channel_(channel), rendezvous_(rendezvous) {}

    void start(Endpoint& from, Announcement& announcement) noexcept;
    /// Gives the data to a receive that has matched it, or with null to none, once it has come.
    void hand_over(Prefetch& prefetch, Request* receive) noexcept;

  private:
    static void on_end(Completion& completion) noexcept;
    void deliver(Prefetch& prefetch) noexcept;

    Channel& channel_;
    Rendezvous& rendezvous_;
    std::list<Prefetch> prefetches_;
};

}  // namespace vrdma::matching
