// Probes. A message that one finds in its sender's port stays there, so that only its receive
// copies it.
#include "matching/matcher.hpp"

namespace vrdma::matching {
namespace {

[[gnu::always_inline]] inline bool finds_in_queue(Probe& probe) noexcept {
    UnexpectedQueue& queue = probe.context.unexpected;
    Message* message = queue.find(probe.pattern);
    if (message != nullptr) {
        probe.status = message->status();
        probe.is_over = true;
        if (probe.claimed != nullptr) {
            *probe.claimed = queue.take(*message);
        }
    }
    return message != nullptr;
}

}  // namespace

/// A message needs a Message of its own if it is claimed, or if the probe has a wildcard source: no
/// other sender's may then come before it. A short one is as quickly copied into that.
[[gnu::always_inline]] inline bool Matcher::finds_in_port(Probe& probe, Endpoint& from,
                                                          RingMessage record) noexcept {
    const auto [kind, bytes] = record;
    Context& context = probe.context;
    const bool needs_message = probe.claimed != nullptr || probe.pattern.source == any_source;
    const std::size_t head = kind == tag::pushed ? sizeof(Pushed) : sizeof(Envelope);
    if (bytes.size() <= (needs_message ? std::max(head, Port::longest) : head) ||
        (kind != tag::eager && kind != tag::pushed) || from.assembly.left > 0 ||
        !context.posted.empty() || context.revoked || context_of(from, bytes) != &context) {
        return false;
    }
    const Pushed found = kind == tag::pushed
                             ? load<Pushed>(bytes)
                             : Pushed{load<Envelope>(bytes), 0, bytes.size() - head};
    if (!probe.pattern.matches(found.envelope) || found.size - 1 >= channel_.settings.slab_size()) {
        return false;
    }
    probe.status = {found.envelope.source, found.envelope.tag, found.size};
    from.has_probed_message = !needs_message;
    if (probe.claimed != nullptr) {
        *probe.claimed = receiver_.expect(from, found, head);
    } else if (needs_message) {
        context.unexpected.push(receiver_.expect(from, found, head));
    }
    return probe.is_over = true;
}

[[gnu::always_inline]] inline void Matcher::look_for(Probe& probe, Endpoint* from) noexcept {
    poll(
        from, probed_size_, probe.blocking, [&] { return finds_in_queue(probe); },
        [&](Endpoint& sender, RingMessage record) { return finds_in_port(probe, sender, record); });
}

void Matcher::go_on_probing(Probe& probe, Endpoint* from) noexcept {
    const auto is_over = [&] {
        if (probe.is_over || finds_in_queue(probe)) {
            return true;
        }
        if (from != nullptr) {
            from->probed = true;
            if (probe.blocking) {
                credits_.on_blocked(*from);
            }
        }
        probe.outcome = prospect(probe.context, probe.pattern.source, probe.blocking);
        return probe.is_over = probe.outcome != Outcome::done;
    };
    if (is_over() || !probe.blocking) {
        return;
    }
    Request shown;  // in the report
    shown.context = &probe.context;
    shown.rank = probe.pattern.source;
    shown.tag = probe.pattern.tag;
    shown.blocking = true;
    probes_.push_back(&shown);
    transport_.whole().wait(Awaited::transport, is_over, [&] { look_for(probe, from); });
    std::erase(probes_, &shown);
}

void Matcher::probe(Probe& probe) noexcept {
    assert(!probe.is_over);
    const std::scoped_lock guard(lock_);
    Endpoint* from = meet_source(probe.context, probe.pattern.source);
    transport_.end_bursts();
    if (!finds_in_queue(probe)) {
        look_for(probe, from);
    }
    if (!probe.is_over) {
        go_on_probing(probe, from);
    }
    probed_size_ = probe.is_over ? probe.status.size : probed_size_;
    transport_.run_completions();
}

void Matcher::take_left_message(const Request& receive) noexcept {
    receive.endpoint->has_probed_message = false;
    poll(receive, false);
    transport_.run_completions();
}

}  // namespace vrdma::matching
