#include "ompi/mca/osc/vrdma/windows/origin.hpp"

#include "ompi/mca/osc/vrdma/windows/latch.hpp"

namespace vrdma::windows {
namespace {

// A row of at least this length is worth a transfer of its own.
constexpr std::size_t long_row = std::size_t{16} << 10U;
// The most bytes that may be unanswered, and what each message counts for beside its data. A reply
// is asked for after each quarter of that.
constexpr std::size_t most_unanswered = std::size_t{1} << 20U;
constexpr std::size_t cost_of_message = 128;

// An access that may overlap more transfers than this waits for them without looking.
constexpr std::size_t most_transfers_compared = 64;

/// Whole elements, up to `most` bytes, of what has yet to be sent.
std::size_t next_piece(const Operation& operation, std::size_t most) {
    const std::size_t left = operation.size - operation.sent;
    return left <= most ? left : most - most % std::max<std::size_t>(operation.element, 1);
}

/// Within a node, up to this much is faster as two copies that overlap than as a system call.
std::size_t longest_in_messages(const Peer& peer) {
    return peer.port.is_far() ? processor.longest_accessed_from_afar
                              : std::min(processor.longest_copied_twice, std::size_t{4} << 20U);
}

Change change_of(const Operation& operation, Response response) {
    return {operation.type, operation.mode, operation.effect, response, {}};
}

bool is_short_local_write(const Partner& to, const Operation& operation) {
    return to.peer.lane.traits.is_local && operation.writes() && operation.size < long_row;
}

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
    operation.mode = FloatMode::standard;
    operation.handle.reset();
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

/// Within a node, messages cost less than a transfer, but they need the target. Under a fence or a
/// post, that must come into MPI anyway, which is soon enough for one message. Otherwise it has to
/// be there now. Longer accesses in a row are better as transfers, which share a system call.
bool Origin::is_better_as_message(const Partner& to, const Operation& operation) noexcept {
    if (!to.peer.lane.traits.is_local || operation.handle->on_device != 0 ||
        operation.origin.device != nullptr || operation.result.device != nullptr) {
        return false;
    }
    const bool is_short = is_one_message(operation, to.peer);
    return (is_short && (to.window.is_fenced || to.is_started)) ||
           ((is_short || (to.since_flush == 1 && operation.size <= longest_in_messages(to.peer))) &&
            to.transfers.empty() && to.peer.lane.is_attentive(to.peer));
}

bool Origin::must_follow_messages(Partner& to, const Operation& operation) noexcept {
    if (!to.needs_receipt && to.replies_due() == 0) {
        to.unconfirmed = {};
        return false;
    }
    return to.unconfirmed.overlaps(operation.extent()) || is_short_local_write(to, operation);
}

bool Origin::must_follow_transfers(const Partner& to, const Operation& operation) noexcept {
    if (to.transfers.empty() || operation.size == 0) {
        return false;
    }
    if ((to.peer.lane.traits.is_local && !operation.handle) ||
        (to.has_long_transfer && is_short_local_write(to, operation))) {
        return true;
    }
    const Extent extent = operation.extent();
    if (!to.transfers_written.overlaps(extent) &&
        !(operation.writes() && to.transfers_read.overlaps(extent))) {
        return false;
    }
    std::size_t compared = 0;
    for (const Operation* other = to.transfers.front(); other != nullptr;
         other = to.transfers.after(*other)) {
        if (++compared > most_transfers_compared ||
            ((operation.writes() || other->writes()) && other->extent().overlaps(extent))) {
            return true;
        }
    }
    return false;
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

[[gnu::flatten]] void Origin::start(Partner& to, Operation& operation) noexcept {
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
        return;
    }
    if (operation.handle && (is_better_as_message(to, operation) || !suits_transfers(operation))) {
        operation.handle.reset();
    }
    to.unsent.push(operation);
    if (++to.unsent_count == 1) {
        send_what_fits(to);
    }
    if (to.unsent_count > 0 && !to.Link<0>::is_linked()) {
        sending_.push(to);
        protocol_.busy = true;
    }
}

[[gnu::noinline]] void Origin::ask_for_receipt(Partner& to) noexcept {
    to.flushes_each = std::exchange(to.since_flush, 0) == 1;
    // Transfers need no receipt, but one that is still unsent may yet go as messages.
    if (!to.window.is_mapped && (to.needs_receipt || to.unsent_count > 0)) {
        start(to, make_operation());
    }
}

void Origin::start_transfers(Operation& operation) noexcept {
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
            row.handle = *operation.handle;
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
}

void Origin::transferred(Transfer& transfer) noexcept {
    auto& row = static_cast<Row&>(transfer);
    if (row.result != Result::done) {
        fail(*row.operation, Error::lost);
    }
    release(*row.operation);
    rows_.give(row);
}

std::size_t Origin::cut_rows(const Operation& operation, std::size_t room) noexcept {
    const std::size_t element = std::max<std::size_t>(operation.element, 1);
    std::size_t size = next_piece(operation, room);
    const auto add = [&](std::uint64_t address, std::size_t width, std::size_t height,
                         std::ptrdiff_t stride) {
        const Rows rows{address, static_cast<std::uint32_t>(width),
                        static_cast<std::uint32_t>(height), stride};
        head_.insert(head_.end(), encode(rows).begin(), encode(rows).end());
    };
    for (;;) {
        head_.resize(sizeof(AccessHead));
        operation.layout->walk(operation.address, operation.sent, size, add);
        const std::size_t needed = head_.size() - sizeof(AccessHead) + size;
        if (needed <= room) {
            return size;
        }
        assert(size > element);
        size = std::max(std::min(size * room / needed, size - element) / element, 1UL) * element;
    }
}

std::optional<Payload> Origin::data_of(Operation& operation, std::size_t size) noexcept {
    const Payload& origin = operation.origin;
    if (origin.device != nullptr) [[unlikely]] {
        return read_back(operation, size);
    }
    return operation.effect == effect::compare_and_swap || operation.effect == effect::none
               ? origin
               : origin.part(operation.sent, size);
}

std::optional<Payload> Origin::read_back(Operation& operation, std::size_t size) noexcept {
    Payload& origin = operation.origin;
    Readback& readback = operation.readback;
    if (readback.has_begun() && readback.result() == Result::done &&
        !readback.part(operation.sent, size)) {
        readback.reset();
    }
    const std::size_t most =
        std::min(transport_.services().settings.slab_size(), operation.size - operation.sent);
    if (readback.poll(transport_.copier(), origin, operation.sent, most) == Result::failed) {
        fail(operation, Error::lost);
    }
    return readback.part(operation.sent, size);
}

bool Origin::send_next_message(Partner& to, Operation& operation) noexcept {
    if (to.unanswered >= most_unanswered) {
        return false;
    }
    const std::size_t room = to.peer.max_message - sizeof(AccessHead);
    const bool has_rows = operation.layout != nullptr;
    const std::size_t size = has_rows ? cut_rows(operation, room) : next_piece(operation, room);
    const std::span head(head_.data(), has_rows ? head_.size() : sizeof(AccessHead));
    const std::optional<Payload> data = data_of(operation, size);
    if (!data) {
        return false;
    }
    const std::size_t cost = head.size() + size + cost_of_message;
    const bool fetches = operation.result.size > 0;
    const bool waits = fetches || operation.size == 0;
    const bool asks =
        waits || to.unasked + cost >= most_unanswered / 4 ||
        (to.flushes_each && to.since_flush == 1 && operation.sent + size == operation.size);
    const AccessHead access{
        to.window.id, operation.address + operation.low + operation.sent,
        static_cast<std::uint32_t>(size),
        static_cast<std::uint32_t>((head.size() - sizeof(AccessHead)) / sizeof(Rows)),
        change_of(operation, fetches ? Response::old_data
                             : asks  ? Response::receipt
                                     : Response::none)};
    std::memcpy(head.data(), &access, sizeof access);
    if (!Outbox::write(to.peer, tag::access, head, *data)) {
        return false;
    }
    if (transport_.services().settings.trace) [[unlikely]] {
        trace(transport_, to.peer, "sends ", tag::access, " to");
    }
    to.unasked += cost;
    to.unanswered += cost;
    to.needs_receipt = !asks;
    if (size > 0) {
        to.unconfirmed.cover(operation.extent());
    }
    if (asks) {
        to.awaited.push_back({waits ? &operation : nullptr, operation.sent, fetches ? size : 0,
                              std::exchange(to.unasked, 0)});
        operation.holds += waits ? 1 : 0;
    }
    operation.sent += size;
    return true;
}

bool Origin::apply_next_piece(Partner& to, Operation& operation) noexcept {
    // Copies to a device keep their bytes until they have run, so only a few may be under way.
    constexpr unsigned most_holds = 8;
    const bool is_one_copy = operation.element == 0 && operation.origin.device == nullptr &&
                             operation.result.device == nullptr;
    const std::size_t size = is_one_copy ? operation.size : next_piece(operation, longest_piece);
    const std::optional<Payload> data = data_of(operation, size);
    if (!data || operation.holds > most_holds) {
        return false;
    }
    const Payload target =
        Payload{from_wire(operation.address + (operation.layout != nullptr ? 0 : operation.low)),
                operation.size, operation.layout}
            .part(operation.sent, size);
    const std::size_t offset = std::exchange(operation.sent, operation.sent + size);
    if (is_one_copy) {
        operation.writes() ? target.copy_from(*data) : operation.result.copy_from(target);
        return true;
    }
    const Latched latched(to.window, to);
    if (operation.result.size > 0) {
        fill_result(operation, offset, effects_.gather(target));
    }
    if (operation.writes()) {
        const Bytes bytes =
            data->layout != nullptr ? effects_.gather(*data) : Bytes(data->base, data->size);
        if (!effects_.apply(to.window.host, change_of(operation, Response::none), bytes, target)) {
            fail(operation, Error::range);
        }
    }
    return true;
}

bool Origin::take_step(Partner& to, Operation& operation) noexcept {
    if (operation.sent == 0 && operation.handle && must_follow_messages(to, operation)) {
        operation.handle.reset();
    }
    if (operation.sent == 0 && must_follow_transfers(to, operation)) {
        return false;
    }
    if (operation.handle) {
        start_transfers(operation);
        return true;
    }
    if (to.window.is_mapped) {
        return apply_next_piece(to, operation);
    }
    // A flush counts on the replies that are due when it begins, and those may come later.
    const bool is_needless = operation.size == 0 && !to.needs_receipt && to.replies_due() == 0;
    return is_needless || send_next_message(to, operation);
}

int Origin::send_what_fits(Partner& to) noexcept {
    // Between bursts, what the peer is sending to us gets its turn.
    constexpr int burst = 32;
    int count = 0;
    for (; count < burst && !to.unsent.empty(); ++count) {
        Operation& operation = *to.unsent.front();
        if (operation.error == Error::none && !take_step(to, operation)) {
            break;
        }
        if (operation.sent == operation.size || operation.error != Error::none) {
            static_cast<Link<1>&>(operation).unlink();
            --to.unsent_count;
            if (operation.memory == nullptr) {
                to.accesses += operation.size > 0 ? 1 : 0;
            } else {
                if (to.transfers.empty()) {
                    to.transfers_read = to.transfers_written = {};
                    to.has_long_transfer = false;
                }
                to.transfers.push(operation);
                (operation.writes() ? to.transfers_written : to.transfers_read)
                    .cover(operation.extent());
                to.has_long_transfer |= operation.size >= long_row;
            }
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

void Origin::fill_result(Operation& operation, std::size_t offset, Bytes data) noexcept {
    if (operation.result.device == nullptr) {
        operation.result.unpack(offset, data);
    } else {
        write_to_device(operation, offset, data);
    }
}

void Origin::write_to_device(Operation& operation, std::size_t offset, Bytes data) noexcept {
    ++operation.holds;
    transport_.copier().write(operation.result, offset, data, [this, &operation](Result result) {
        if (result != Result::done) {
            fail(operation, Error::lost);
        }
        release(operation);
    });
}

[[gnu::flatten]] bool Origin::on_reply(Partner& from, Bytes message) noexcept {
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
    } else if (!data.empty()) {
        fill_result(*operation, awaited.offset, data);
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
        static_cast<Link<1>&>(operation).unlink();
        transport_.deregister_memory(*std::exchange(operation.memory, nullptr));
    }
    operation.attachment ? hand_back(operation) : retire(operation);
}

void Origin::hand_back(Operation& operation) noexcept {
    transport_.copier().forget_kernels(operation.origin);
    transport_.copier().forget_kernels(operation.result);
    operation.readback.reset();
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
