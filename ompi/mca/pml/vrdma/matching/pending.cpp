// What the matching layer waits for, for the report.
#include "matching/matcher.hpp"

namespace vrdma::matching {

static_assert(Pending::any == any_tag);

void Matcher::visit_pending(const VisitPending& visit) {
    const auto show = [&](const char* what, Request& request, Peer* peer) {
        if (request.context != nullptr) {  // a Prefetch has none, and is shown as its message
            visit({what, peer, &request.first_seen, request.context->group->name(), request.tag,
                   request.payload.size});
        }
    };
    const auto named_by = [](const Request& request) -> Peer* {
        if (request.context == nullptr) {
            return nullptr;
        }
        const Context& context = *request.context;
        const Endpoint* endpoint =
            (request.is_send ? context.destinations : context.sources).find(request.rank);
        return endpoint != nullptr ? &endpoint->peer : nullptr;
    };
    const auto show_incoming = [&](const Incoming& incoming) {
        show("receive, under way", *incoming.request, incoming.peer);
    };
    contexts_.for_each([&](const Context& context) {
        context.posted.for_each(
            [&](Request& receive) { show("posted receive", receive, named_by(receive)); });
        context.unexpected.for_each([&](Message& message) {
            visit({"unmatched message", &message.from->peer, &message.first_seen,
                   context.group ? context.group->name() : "a communicator yet to be made here",
                   message.envelope.tag, message.size});
        });
    });
    for (const Endpoint& endpoint : endpoints_) {
        endpoint.pending_sends.for_each(
            [&](Request& send) { show("send, queued", send, &endpoint.peer); });
        endpoint.awaiting.for_each(show_incoming);
        if (endpoint.assembly.missing != 0 && endpoint.assembly.receive != nullptr) {
            show("receive, under way", *endpoint.assembly.receive, &endpoint.peer);
        }
    }
    rendezvous_.reading().for_each(show_incoming);
    sender_.for_each_outgoing([&](const Outgoing& outgoing) {
        const char* waiting =
            outgoing.request->is_deferred ? "send, out of credit" : "send, not yet received";
        show(outgoing.asked > 0 ? "send, under way" : waiting, *outgoing.request,
             &outgoing.endpoint->peer);
    });
    channel_.copier.for_each_waiting([&](Request& request) {
        show("device copy, behind a kernel", request, named_by(request));
    });
}

}  // namespace vrdma::matching
