#include "ompi/mca/osc/vrdma/windows/origin.hpp"

namespace vrdma::windows {
namespace {

// A row of at least this length is worth a transfer of its own.
constexpr std::size_t long_row = std::size_t{16} << 10U;
// The most bytes that may be unanswered, and what each message counts for beside its data. A reply
// is asked for after each quarter of that.
constexpr std::size_t most_unanswered = std::size_t{1} << 20U;
constexpr std::size_t cost_of_message = 128;

Payload& local_side(Operation& operation) {
    return operation.effect == effect::none ? operation.result : operation.origin;
}

}  // namespace

Operation& Origin::make_operation() noexcept {
    Kept& operation = operations_.take();
    operation.owner = this;
    operation.origin = operation.result = {};
    operation.size = operation.element = 0;
    operation.layout = nullptr;
    operation.effect = effect::none;
    return operation;
}

void Origin::discard(Operation& operation) noexcept {
    assert(!operation.attachment);
    operations_.give(static_cast<Kept&>(operation));
}

bool Origin::is_one_message(const Operation& operation, const Peer& peer) noexcept {
    return operation.layout == nullptr && sizeof(AccessHead) + operation.size <= peer.max_message &&
           (operation.element > 0 || operation.size < long_row);
}

/// Between fences nothing is gained by doing without the target, which must come to the next one.
/// On its node, one message then costs less than a transfer.
bool Origin::is_better_as_message(const Partner& to, const Operation& operation,
                                  const Handle& handle) noexcept {
    return to.window.is_fenced && to.peer.ring != nullptr && is_one_message(operation, to.peer) &&
           handle.on_device == 0 && operation.origin.device == nullptr &&
           operation.result.device == nullptr;
}

bool Origin::suits_transfers(const Operation& operation) noexcept {
    bool suits = operation.element == 0 && operation.size > 0 &&
                 operation.origin.layout == nullptr && operation.result.layout == nullptr;
    if (suits && operation.layout != nullptr) {
        operation.layout->walk(
            0, 0, operation.size,
            [&](std::uint64_t /*address*/, std::size_t width, std::size_t /*height*/,
                std::ptrdiff_t /*stride*/) { suits = suits && width >= long_row; });
    }
    return suits;
}

void Origin::start(Partner& to, Operation& operation, const Handle* handle) noexcept {
    operation.partner = &to;
    operation.number = started_++;
    operation.sent = 0;
    operation.holds = 1;
    operation.error = Error::none;
    if (!to.Link<1>::is_linked()) {
        to.window.touched.push(to);
    }
    to.operations.push(operation);
    to.since_flush += operation.size > 0 ? 1 : 0;
    for (Payload* payload : {&operation.origin, &operation.result}) {
        if (payload->device != nullptr) [[unlikely]] {
            transport_.copier().follow_kernels(*payload);
        }
    }
    if (to.peer.lost) {
        fail(operation, Error::lost);
        release(operation);
    } else if (handle != nullptr && !is_better_as_message(to, operation, *handle) &&
               suits_transfers(operation)) {
        start_transfers(operation, *handle);
    } else {
        to.peer.lane.counters.one_sided += operation.size > 0 ? 1 : 0;
        to.unsent.push(operation);
        if (++to.unsent_count == 1) {
            send_what_fits(to);
        }
        if (to.unsent_count > 0 && !to.Link<0>::is_linked()) {
            sending_.push(to);
            protocol_.busy = true;
        }
    }
}

void Origin::ask_for_receipt(Partner& to) noexcept {
    to.flushes_each = std::exchange(to.since_flush, 0) == 1;
    if (to.needs_receipt || to.unsent_count > 0) {
        start(to, make_operation(), nullptr);
    }
}

void Origin::start_transfers(Operation& operation, const Handle& handle) noexcept {
    Peer& peer = operation.partner->peer;
    const bool gets = operation.effect == effect::none;
    Memory& memory = transport_.register_payload(
        &peer, local_side(operation), gets ? Access::local_write : Access::local_read, true);
    operation.memory = &memory;
    const auto start_rows = [&](std::uint64_t address, std::size_t width, std::size_t height,
                                std::ptrdiff_t stride) {
        for (; height > 0; --height, address += stride, operation.sent += width) {
            Row& row = rows_.take() = {};
            row.operation = &operation;
            row.protocol = &protocol_;
            row.direction = gets ? Direction::read : Direction::write;
            row.peer = &peer;
            row.memory = &memory;
            row.local = memory.base + operation.sent;
            row.remote = address;
            row.handle = handle;
            row.size = width;
            ++operation.holds;
            transport_.pipeline().start(row);
        }
    };
    if (operation.layout != nullptr) {
        operation.layout->walk(operation.address, 0, operation.size, start_rows);
    } else {
        start_rows(operation.address + operation.low, operation.size, 1, 0);
    }
    release(operation);
}

void Origin::transferred(Transfer& transfer) noexcept {
    auto& row = static_cast<Row&>(transfer);
    if (row.result != Result::done) {
        fail(*row.operation, Error::lost);
    }
    release(*row.operation);
    rows_.give(row);
}

std::size_t Origin::cut(const Operation& operation, const Peer& peer) noexcept {
    const std::size_t room = peer.max_message - sizeof(AccessHead);
    const std::size_t element = std::max<std::size_t>(operation.element, 1);
    const std::size_t left = operation.size - operation.sent;
    std::size_t size = left <= room ? left : room / element * element;
    head_.resize(sizeof(AccessHead));
    const auto add = [&](std::uint64_t address, std::size_t width, std::size_t height,
                         std::ptrdiff_t stride) {
        const Rows rows{address, static_cast<std::uint32_t>(width),
                        static_cast<std::uint32_t>(height), stride};
        head_.insert(head_.end(), encode(rows).begin(), encode(rows).end());
    };
    while (operation.layout != nullptr) {
        operation.layout->walk(operation.address, operation.sent, size, add);
        const std::size_t needed = head_.size() - sizeof(AccessHead) + size;
        if (needed <= room) {
            break;
        }
        assert(size > element);
        size = std::max(std::min(size * room / needed, size - element) / element, 1UL) * element;
        head_.resize(sizeof(AccessHead));
    }
    return size;
}

std::optional<Payload> Origin::data_of(Operation& operation, std::size_t size) noexcept {
    Payload& origin = operation.origin;
    if (origin.device == nullptr) {
        return operation.effect == effect::compare_and_swap || operation.effect == effect::none
                   ? origin
                   : origin.part(operation.sent, size);
    }
    if (operation.is_staging) {
        return std::nullopt;
    }
    if (!operation.staged.empty() &&
        operation.sent + size <= operation.staged_from + operation.staged.size()) {
        return Payload{&operation.staged[operation.sent - operation.staged_from], size};
    }
    const auto take = [this, &operation](Result result, Bytes bytes) {
        operation.is_staging = false;
        operation.staged.assign(bytes.begin(), bytes.end());
        if (result != Result::done) {
            fail(operation, Error::lost);
        }
        release(operation);
    };
    Copier& copier = transport_.copier();
    const Result state = copier.readiness(origin);
    const std::size_t most = transport_.services().settings.slab_size();
    if (state == Result::failed) {
        fail(operation, Error::lost);
    } else if (state == Result::done &&
               copier.read(origin, operation.sent, std::min(most, operation.size - operation.sent),
                           take)) {
        operation.is_staging = true;
        operation.staged_from = operation.sent;
        ++operation.holds;
    }
    return std::nullopt;
}

bool Origin::send_next_message(Partner& to, Operation& operation) noexcept {
    if (to.unanswered >= most_unanswered) {
        return false;
    }
    const std::size_t size = cut(operation, to.peer);
    const std::optional<Payload> data = data_of(operation, size);
    if (!data) {
        return false;
    }
    const std::size_t cost = head_.size() + size + cost_of_message;
    const bool fetches = operation.result.size > 0;
    const bool waits = fetches || operation.size == 0;
    const bool asks =
        waits || to.unasked + cost >= most_unanswered / 4 ||
        (to.flushes_each && to.since_flush == 1 && operation.sent + size == operation.size);
    const AccessHead access{
        to.window.id,
        operation.address + operation.low + operation.sent,
        size,
        static_cast<std::uint32_t>((head_.size() - sizeof(AccessHead)) / sizeof(Rows)),
        operation.type,
        operation.effect,
        fetches ? Response::old_data
        : asks  ? Response::receipt
                : Response::none};
    std::memcpy(head_.data(), &access, sizeof access);
    if (!Outbox::write(to.peer, tag::access, head_, *data, 0, data->size)) {
        return false;
    }
    if (transport_.services().settings.trace) [[unlikely]] {
        transport_.services().listener.trace(to.peer, "sends Access to");
    }
    to.unasked += cost;
    to.unanswered += cost;
    to.needs_receipt = !asks;
    if (asks) {
        to.awaited.push_back({waits ? &operation : nullptr, operation.sent, fetches ? size : 0,
                              std::exchange(to.unasked, 0)});
        operation.holds += waits ? 1 : 0;
    }
    operation.sent += size;
    return true;
}

int Origin::send_what_fits(Partner& to) noexcept {
    // Between bursts, what the peer is sending to us gets its turn.
    constexpr int burst = 32;
    int count = 0;
    for (; count < burst && !to.unsent.empty(); ++count) {
        Operation& operation = *to.unsent.front();
        if (operation.error == Error::none && !send_next_message(to, operation)) {
            break;
        }
        if (operation.sent == operation.size || operation.error != Error::none) {
            static_cast<Link<1>&>(operation).unlink();
            --to.unsent_count;
            release(operation);
        }
    }
    return count;
}

int Origin::progress() noexcept {
    int count = 0;
    for (Partner* next = sending_.front(); next != nullptr;) {
        Partner& partner = *std::exchange(next, sending_.after(*next));
        count += send_what_fits(partner);
        if (partner.unsent.empty()) {
            partner.Link<0>::unlink();
        }
    }
    return count;
}

bool Origin::on_reply(Partner& from, Bytes message) noexcept {
    if (message.size() < sizeof(Reply) || from.answered == from.awaited.size()) {
        return false;
    }
    const bool was_refused = load<Reply>(message).refused != 0;
    const Bytes data = message.subspan(sizeof(Reply));
    const Partner::Awaited awaited = from.awaited[from.answered];
    if (data.size() != awaited.size && !(was_refused && data.empty())) {
        return false;
    }
    if (++from.answered * 2 >= from.awaited.size()) {
        from.awaited.erase(from.awaited.begin(),
                           from.awaited.begin() + std::exchange(from.answered, 0));
    }
    ++from.replies;
    from.unanswered -= awaited.cost;
    from.error = was_refused && from.error == Error::none ? Error::range : from.error;
    Operation* operation = awaited.operation;
    if (operation == nullptr) {
        return true;
    }
    if (data.size() != awaited.size) {
        fail(*operation, Error::range);
    } else if (operation->result.device != nullptr) [[unlikely]] {
        ++operation->holds;
        transport_.copier().write(operation->result, awaited.offset, data,
                                  [this, operation](Result result) {
                                      if (result != Result::done) {
                                          fail(*operation, Error::lost);
                                      }
                                      release(*operation);
                                  });
    } else if (!data.empty()) {
        operation->result.unpack(awaited.offset, data);
    }
    release(*operation);
    return true;
}

void Origin::abandon(Partner& partner) noexcept {
    partner.replies += partner.replies_due();
    partner.needs_receipt |= partner.replies_due() > 0;  // which makes the next flush fail
    for (const Partner::Awaited& awaited : std::span(partner.awaited).subspan(partner.answered)) {
        if (awaited.operation != nullptr) {
            fail(*awaited.operation, Error::lost);
            release(*awaited.operation);
        }
    }
    partner.awaited.clear();
    partner.answered = 0;
    partner.unsent.for_each([this](Operation& operation) { fail(operation, Error::lost); });
}

void Origin::fail(Operation& operation, Error error) noexcept {
    Partner& partner = *operation.partner;
    transport_.report_loss(partner.peer);
    operation.error = operation.error == Error::none ? error : operation.error;
    partner.error = partner.error == Error::none ? error : partner.error;
}

void Origin::release(Operation& operation) noexcept {
    assert(operation.holds > 0);
    if (--operation.holds > 0) {
        return;
    }
    if (operation.memory != nullptr) {
        transport_.deregister_memory(*std::exchange(operation.memory, nullptr));
    }
    if (!operation.attachment) {
        retire(operation);
        return;
    }
    transport_.copier().forget_kernels(operation.origin);
    transport_.copier().forget_kernels(operation.result);
    operation.staged = std::vector<std::byte>();
    operation.notify = [](Completion& completion) noexcept {
        auto& self = static_cast<Kept&>(completion);
        {
            const Lock::Dropped dropped(self.owner->transport_.lock());
            self.attachment->finish(self.error);
            self.attachment.reset();
        }
        self.owner->retire(self);
    };
    transport_.complete(operation);
}

void Origin::retire(Operation& operation) noexcept {
    assert(operation.origin.kernels == nullptr && operation.result.kernels == nullptr);
    static_cast<Link<0>&>(operation).unlink();
    operations_.give(static_cast<Kept&>(operation));
}

}  // namespace vrdma::windows
