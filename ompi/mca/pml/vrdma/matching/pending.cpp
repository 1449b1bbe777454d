// What the matching layer waits for, for the report.
#include "matching/matcher.hpp"

namespace vrdma::matching {

static_assert(Pending::any == any_tag);

namespace {

/// The report needs to know only that a tag is a collective's.
int shown(MatchTag tag) {
    return static_cast<int>(std::max<MatchTag>(tag, INT32_MIN));
}

}  // namespace

void Matcher::visit_pending(const VisitPending& visit) {
    const Request* awaited = blocked_on();
    const auto show = [&](const char* what, Request& request, Peer* peer) {
        visit({what, peer, &request.first_seen, request.context->group->name(), shown(request.tag),
               request.payload.size, true, request.blocking || &request == awaited,
               request.task != nullptr ? request.task->name() : ""});
    };
    const auto named_by = [](const Request& request) -> Peer* {
        const Context& context = *request.context;
        const Endpoint* endpoint =
            (request.is_send ? context.destinations : context.sources).find(request.rank);
        return endpoint != nullptr ? &endpoint->peer : nullptr;
    };
    for (Request* probe : probes_) {
        show("probe", *probe, named_by(*probe));
    }
    contexts_.for_each([&](const Context& context) {
        context.posted.for_each(
            [&](Request& receive) { show("posted receive", receive, named_by(receive)); });
        context.unexpected.for_each([&](Message& message) {
            visit({"unmatched message", &message.from->peer, &message.first_seen,
                   context.group ? context.group->name() : "a communicator yet to be made here",
                   shown(message.envelope.tag), message.size});
        });
    });
    for (const Endpoint& endpoint : endpoints_) {
        endpoint.pending_sends.for_each([&](Request& send) {
            show(send.payload.kernels != nullptr ? "send, behind a kernel" : "send, queued", send,
                 &endpoint.peer);
        });
    }
    rendezvous_.under_way().for_each([&](const Incoming& incoming) {
        if (incoming.request != nullptr) {  // a Prefetch is shown as its message
            show(incoming.memory->kernels != nullptr ? "receive, behind a kernel"
                                                     : "receive, under way",
                 *incoming.request, incoming.peer);
        }
    });
    sender_.for_each_outgoing([&](const Outgoing& outgoing) {
        show(outgoing.request->is_deferred ? "send, out of credit" : "send, not yet received",
             *outgoing.request, &outgoing.endpoint->peer);
    });
    if (transport_.copier().behind_kernels() > 0) {
        visit({"data for device receives, behind a kernel", nullptr});
    }
}

}  // namespace vrdma::matching
