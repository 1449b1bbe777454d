#include "matching/prefetcher.hpp"

namespace vrdma::matching {

void Prefetcher::start(Endpoint& from, Announcement& announcement) noexcept {
    const std::size_t size = announcement.rts.size;
    Prefetch& prefetch = prefetches_.emplace_front();
    prefetch.owner = this;
    prefetch.place = prefetches_.begin();
    prefetch.data.resize(size);
    prefetch.payload = {prefetch.data.data(), size};
    prefetch.status.size = size;
    prefetch.notify = on_end;
    announcement.prefetch = &prefetch;
    channel_.count_unmatched(static_cast<std::int64_t>(size));
    rendezvous_.start(prefetch, from, announcement.rts);
}

void Prefetcher::hand_over(Prefetch& prefetch, Request* receive) noexcept {
    prefetch.receive = receive;
    if (prefetch.has_ended) {
        deliver(prefetch);
    }
}

void Prefetcher::on_end(Completion& completion) noexcept {
    auto& prefetch = static_cast<Prefetch&>(completion);
    Prefetcher& self = *prefetch.owner;
    const std::scoped_lock guard(self.channel_.transport.lock());
    prefetch.has_ended = true;
    if (prefetch.receive) {
        self.deliver(prefetch);
    }
}

void Prefetcher::deliver(Prefetch& prefetch) noexcept {
    Request* receive = *prefetch.receive;
    if (receive != nullptr && prefetch.outcome == Outcome::done) {
        channel_.deliver(*receive, 0, prefetch.data);
        channel_.finish(*receive, receive->outcome);
    } else if (receive != nullptr) {
        channel_.finish(*receive, prefetch.outcome);
    }
    channel_.count_unmatched(-static_cast<std::int64_t>(prefetch.data.size()));
    prefetches_.erase(prefetch.place);
}

}  // namespace vrdma::matching
