#include "lanes/verbs/data_path/datagram_link.hpp"

#include <utility>

#include "lanes/verbs/data_path/message_queue.hpp"
#include "memory/sized_pools.hpp"

namespace vrdma::verbs {
namespace {

using namespace std::chrono_literals;

// For a packet of up to this size, a receipt would add over a quarter to the load on the wire. Such
// a packet keeps its send buffer for longer, so it must fit one of the many small ones.
constexpr std::size_t longest_without_receipt =
    SizedPools::smallest - MessageQueue::buffer_size(0) + sizeof(PacketHeader);
// So many of those may be in flight to a peer. An all-to-all needs two, as each packet is
// acknowledged by one of the next round.
constexpr unsigned most_without_receipt = 2;
// The peer acknowledges them within two of its ticks.
constexpr Nanos timeout_without_receipt = 20ms;
// The endpoint's ticks are frequent enough for a longer timeout.
constexpr Nanos longest_exact_timeout = 10ms;

static_assert(sizeof(DatagramHeader) + sizeof(Address) + sizeof(Receipt) <=
              DatagramShape::longest_control);

bool is_before(std::uint32_t one, std::uint32_t other) {
    return static_cast<std::int32_t>(one - other) < 0;
}

/// Offers each segment to `take`, and keeps those for which it returns false.
template <typename Take>
void sift(Queue<Segment>& segments, const Take& take) {
    for (Queue<Segment> all = std::exchange(segments, {}); Segment* segment = all.pop();) {
        if (!take(*segment)) {
            segments.push(*segment);
        }
    }
}

}  // namespace

DatagramContext::DatagramContext(const Services& its_services, const Rails& its_rails,
                                 const Address& its_address)
    : services(its_services),
      rails(its_rails),
      address(its_address),
      of_rails_(max_rails, OfRail{Congestion(services.settings.local_ranks)}) {}

void DatagramContext::progress() noexcept {
    listed_ -= std::erase_if(owing_, [](DatagramLink* link) {
        link->send_receipt();
        link->is_owing_ = link->owes_receipt_ && link->is_open();
        return !link->is_owing_;
    });
    if (const Nanos time = timed_.empty() ? Nanos{} : exact_now(); time > next_timeout_) {
        next_timeout_ = Nanos::max();
        listed_ -= std::erase_if(timed_, [&](DatagramLink* link) {
            link->check_timer(time);
            link->is_timed_ = link->flying_ > 0 && link->due_ - time <= longest_exact_timeout;
            next_timeout_ = link->is_timed_ ? std::min(next_timeout_, link->due_) : next_timeout_;
            return !link->is_timed_;
        });
        // With many links, timeouts are gathered, so that the list is not walked for each.
        next_timeout_ = std::max<Nanos>(next_timeout_, time + timed_.size() * 100ns);
    }
    for (OfRail& rail : of_rails_) {
        while (!rail.blocked.empty() && rail.blocked.front()->send_waiting(true)) {
            rail.blocked.front()->is_blocked_ = false;
            rail.blocked.pop_front();
            --listed_;
        }
    }
}

template <typename List>
void DatagramLink::join(List& list, bool& is_listed) noexcept {
    if (!std::exchange(is_listed, true)) {
        list.push_back(this);
        ++context_.listed_;
    }
}

template <typename List>
void DatagramLink::leave(List& list, bool& is_listed) noexcept {
    if (std::exchange(is_listed, false)) {
        context_.listed_ -= std::erase(list, this);
    }
}

DatagramLink::~DatagramLink() {
    clear();
    lend(0, 0);
    leave(context_.owing_, is_owing_);
    leave(context_.timed_, is_timed_);
}

bool DatagramLink::is_offered() const noexcept {
    const auto takes_datagrams = [](const Address& address) {
        return std::ranges::any_of(address.ports,
                                   [](const PortAddress& port) { return port.message_qp != 0; });
    };
    return takes_datagrams(context_.address) && takes_datagrams(peer_.address);
}

bool DatagramLink::aim(Routes& routes, PortPair pair) noexcept {
    for (const PortPair followed : followed_& routes.healthy()) {
        pair = followed;
    }
    if (pair_ != pair) {
        clear();
        const PortAddress& mine = context_.address.ports[pair.mine];
        const PortAddress& theirs = peer_.address.ports[pair.theirs];
        const auto mtu =
            std::min<unsigned>({mine.mtu, theirs.mtu, mine.datagram_mtu, theirs.datagram_mtu});
        pair_ = pair;
        path_.reset();
        is_possible_ = rail().datagrams != nullptr && theirs.message_qp != 0 && mtu >= IBV_MTU_512;
        if (is_possible_) {
            longest_data_ = (128U << mtu) - sizeof(DatagramHeader) - sizeof(DatagramPart) -
                            (has_heard_ ? 0 : sizeof(Address));
            routes.submit([pair](Handshake& handshake) { handshake.find_path(pair); });
        }
    }
    return is_possible_;
}

bool DatagramLink::on_event(const events::PathFound& event) noexcept {
    if (pair_ != event.ports || !is_possible_) {
        return false;
    }
    clear();
    path_ = event.path;
    is_possible_ = path_ != nullptr;
    if (owes_receipt_) {
        owe_receipt();
    }
    return is_possible_;
}

void DatagramLink::forget_path() noexcept {
    clear();
    followed_ = {};
    pair_.reset();
    path_.reset();
}

void DatagramLink::post(DatagramHeader header, Bytes head, Bytes data) noexcept {
    header.secret = peer_.address.secret;
    header.from = context_.services.me;
    header.backlog = std::min<std::uint32_t>(backlog_, UINT8_MAX);
    header.port = pair_->mine;
    header.has_address = has_heard_ ? 0 : 1;
    header.wants_connection = wants_connection ? 1 : 0;
    const PortAddress& to = peer_.address.ports[pair_->theirs];
    rail().counters.sends.add(data.size());
    rail().datagrams->send(
        path_, data.empty() ? to.receipt_qp : to.message_qp,
        {encode(header), has_heard_ ? Bytes{} : encode(context_.address), head, data});
}

std::uint32_t DatagramLink::datagrams_in(const Segment& segment) const noexcept {
    return (segment.size + longest_data_ - 1) / longest_data_;
}

void DatagramLink::add(Bytes packet, std::uint32_t number) noexcept {
    assert(is_open());
    Segment& segment = context_.segments_.take() = {
        nullptr, packet, number, 0, static_cast<std::uint32_t>(packet.size()), 0, {}, false, false};
    backlog_ += datagrams_in(segment);
    waiting_.push(segment);
}

void DatagramLink::clear() noexcept {
    for (Queue<Segment>* segments : {&lost_, &waiting_, &in_flight_}) {
        while (Segment* segment = segments->pop()) {
            leave_window(*segment);
            context_.segments_.give(*segment);
        }
    }
    if (is_blocked_) {
        leave(shared().blocked, is_blocked_);
    }
    backlog_ = flying_ = borrowed_ = timeouts_ = losses_ = 0;
    awaits_receipt_ = false;
}

void DatagramLink::leave_window(Segment& segment) noexcept {
    if (std::exchange(segment.is_in_window, false)) {
        shared().congestion.in_flight -= segment.size;
    }
}

void DatagramLink::drop_acknowledged() noexcept {
    if (std::exchange(acknowledged_, queue_.acknowledged()) == queue_.acknowledged() ||
        is_empty()) {
        return;
    }
    const auto drop = [this](Segment& segment) {
        const bool is_over = is_before(segment.number, acknowledged_);
        if (is_over) {
            context_.segments_.give(segment);
        }
        return is_over;
    };
    for (Queue<Segment>* segments : {&lost_, &waiting_}) {
        sift(*segments, [&](Segment& segment) {
            backlog_ -= is_before(segment.number, acknowledged_) ? datagrams_in(segment) : 0;
            return drop(segment);
        });
    }
    sift(in_flight_, [&](Segment& segment) {
        if (is_before(segment.number, acknowledged_)) {
            shared().congestion.on_arrival(segment.is_in_window ? segment.size : 0);
            leave_window(segment);
            --flying_;
        }
        return drop(segment);
    });
    awaits_receipt_ = awaits_receipt_ && flying_ > 0;
    on_success(exact_now());
}

bool DatagramLink::is_in_span(std::uint32_t serial) const noexcept {
    return flying_ == 0 || serial - in_flight_.front()->serial < Receipt::span;
}

bool DatagramLink::has_credit() const noexcept {
    // One serial is kept for a request.
    return flying_ < rail().caps.datagram_credit + borrowed_ && is_in_span(serial_ + 2);
}

void DatagramLink::pump() noexcept {
    drop_acknowledged();
    if (backlog_ == 0) {
        return;
    }
    if (!is_blocked_ && !send_waiting(false)) {
        join(shared().blocked, is_blocked_);
    }
    if (backlog_ > 0) {
        context_.services.alarm.set();  // the program may now leave MPI
    }
}

bool DatagramLink::send_waiting(bool is_its_turn) noexcept {
    drop_acknowledged();
    const DatagramContext::OfRail& ours = shared();
    while (backlog_ > 0 && has_credit()) {
        if (!ours.congestion.has_room() || (!is_its_turn && !ours.blocked.empty()) ||
            !rail().datagrams->has_room()) {
            return false;
        }
        send_next(exact_now());
    }
    if (backlog_ > 0) {
        hurry();
    }
    return true;
}

void DatagramLink::send_next(Nanos time) noexcept {
    Queue<Segment>& from = lost_.empty() ? waiting_ : lost_;
    Segment* segment = from.front();
    backlog_ -= datagrams_in(*segment);
    if (Segment& rest = *segment; rest.size > longest_data_) {
        segment = &(context_.segments_.take() = rest);
        segment->size = longest_data_;
        rest.offset += longest_data_;
        rest.size -= longest_data_;
        backlog_ += datagrams_in(rest);
    } else {
        from.pop();
    }
    Congestion& congestion = shared().congestion;
    const bool is_whole = segment->size == segment->packet.size();
    // Where datagrams get lost, a receipt is worth its cost, as it finds a loss far sooner.
    const bool wants_receipt = segment->packet.size() > longest_without_receipt || backlog_ > 0 ||
                               flying_ >= most_without_receipt || congestion.has_lately_lost(time);
    segment->serial = ++serial_;
    segment->sent = time;
    segment->wants_receipt = segment->is_in_window = wants_receipt;
    congestion.in_flight += wants_receipt ? segment->size : 0;
    in_flight_.push(*segment);
    if (flying_++ == 0 && losses_ == 0) {
        last_success_ = time;
    }
    if (wants_receipt || flying_ == 1) {
        awaits_receipt_ = wants_receipt;
        awaited_ = serial_;
        asked_at_ = time;
        set_timer(time, wants_receipt ? timeout(time) : timeout_without_receipt);
    }

    DatagramHeader header{};
    header.number = segment->number;
    header.serial = serial_;
    header.kind = is_whole ? DatagramHeader::whole : DatagramHeader::part;
    header.wants_receipt = wants_receipt ? 1 : 0;
    const DatagramPart part{segment->offset, static_cast<std::uint32_t>(segment->packet.size())};
    post(header, is_whole ? Bytes{} : encode(part),
         segment->packet.subspan(segment->offset, segment->size));
}

void DatagramLink::hurry() noexcept {
    if (flying_ > 0 && !awaits_receipt_) {
        request_receipt(exact_now());
    }
}

void DatagramLink::request_receipt(Nanos time) noexcept {
    set_timer(time, timeout(time));
    asked_at_ = time;
    awaits_receipt_ = true;
    // At the end of the span, the last serial was that of a request too, and is used again.
    awaited_ = is_in_span(serial_ + 1) ? serial_ + 1 : serial_;
    if (rail().datagrams->has_room()) {  // or else the next timeout does it
        DatagramHeader header{};
        header.serial = serial_ = awaited_;
        header.kind = DatagramHeader::request;
        header.wants_receipt = 1;
        post(header, {}, {});
    }
}

void DatagramLink::set_timer(Nanos time, Nanos length) noexcept {
    due_ = time + length;
    if (length <= longest_exact_timeout) {
        context_.next_timeout_ = std::min(context_.next_timeout_, due_);
        join(context_.timed_, is_timed_);
    }
}

void DatagramLink::check_timer(Nanos time) noexcept {
    drop_acknowledged();
    if (flying_ == 0 || time < due_) {
        return;
    }
    // A peer that is busy must not hold up what goes to the others.
    for (Segment* segment = in_flight_.front(); segment != nullptr; segment = segment->next) {
        leave_window(*segment);
    }
    timeouts_ = std::min(timeouts_ + 1, 13);
    request_receipt(time);
}

/// The first few in a row grow slowly, so that a few losses together cost little. After those, the
/// peer is more likely to be busy.
Nanos DatagramLink::timeout(Nanos time) const noexcept {
    const unsigned doublings = timeouts_ < 8 ? timeouts_ / 2 : 2 * timeouts_ - 12;
    return std::min<Nanos>(shared().congestion.timeout(time) * (1U << doublings),
                           Congestion::longest_timeout);
}

void DatagramLink::on_success(Nanos time) noexcept {
    last_success_ = time;
    timeouts_ = losses_ = 0;
}

void DatagramLink::on_receipt(const Datagram& datagram) noexcept {
    if (is_empty()) {
        return;
    }
    const std::uint32_t newest =
        serial_ - static_cast<std::uint16_t>(serial_ - datagram.header.serial);
    const Nanos time = exact_now();
    Congestion& congestion = shared().congestion;
    // The round trip is that of data if any has arrived. A busy peer answers the last of many
    // requests at once, which would make it seem short.
    std::optional<Nanos> sent =
        awaits_receipt_ && newest == awaited_ ? std::optional(asked_at_) : std::nullopt;
    while (flying_ > 0 && !is_before(newest, in_flight_.front()->serial)) {
        Segment& segment = *in_flight_.pop();
        --flying_;
        const std::uint32_t age = newest - segment.serial;
        leave_window(segment);
        if ((age < Receipt::span && (datagram.receipt.arrived >> age & 1U) != 0) ||
            is_before(segment.number, queue_.acknowledged())) {
            congestion.on_arrival(segment.size);
            sent = segment.wants_receipt ? segment.sent : sent;
            context_.segments_.give(segment);
            on_success(time);
        } else {
            congestion.on_loss(segment.sent, time);
            backlog_ += datagrams_in(segment);
            lost_.push(segment);
            losses_ += losses_ < UINT8_MAX ? 1 : 0;
            ++context_.services.counters.replays;
        }
    }
    if (sent) {
        congestion.on_round_trip(time - *sent);
    }
    borrowed_ = backlog_ > 0 ? std::min(datagram.receipt.loan, Receipt::span) : 0;
    awaits_receipt_ = awaits_receipt_ && flying_ > 0 && is_before(newest, awaited_);
    if (flying_ > 0) {
        set_timer(time, awaits_receipt_ ? timeout(time) : timeout_without_receipt);
    }
}

bool DatagramLink::note_serial(std::uint16_t serial) noexcept {
    if (const std::uint16_t age = newest_ - serial; age < Receipt::span) {
        arrived_ |= std::uint64_t{1} << age;
        return false;
    }
    const std::uint16_t step = serial - std::exchange(newest_, serial);
    arrived_ = (step < Receipt::span ? arrived_ << step : 0) | 1U;
    return step == 1;
}

void DatagramLink::lend(std::uint8_t rail, unsigned backlog) noexcept {
    context_.of_rails_[lender_].lent -= lent_;
    lender_ = rail;
    lent_ = 0;
    if (unsigned& lent = context_.of_rails_[rail].lent; backlog > 0) {
        // No sender gets more than half of what is left, so that later ones get some too.
        const unsigned spare = context_.rails[rail].caps.datagram_loans;
        lent_ = std::min({backlog, Receipt::span, (spare - std::min(spare, lent)) / 2});
        lent += lent_;
    }
}

void DatagramLink::on_datagram(const Rail& rail, const Datagram& datagram,
                               bool is_repeat) noexcept {
    const DatagramHeader& header = datagram.header;
    if (!std::exchange(has_heard_, true) && is_possible_) {
        longest_data_ += sizeof(Address);
        backlog_ = 0;
        for (const Queue<Segment>* segments : {&lost_, &waiting_}) {
            for (const Segment* each = segments->front(); each != nullptr; each = each->next) {
                backlog_ += datagrams_in(*each);
            }
        }
    }
    peer_wants_connection = header.wants_connection != 0;
    if (header.kind == DatagramHeader::receipt) {
        on_receipt(datagram);
        return;
    }
    // Our receipts may be getting lost, so they then go back on the pair of ports that works.
    if (is_repeat || header.kind == DatagramHeader::request) {
        followed_ = PortPair{rail.index, header.port};
    }
    const bool is_next = note_serial(header.serial);
    lend(rail.index, header.backlog);
    if (!is_next || header.wants_receipt != 0) {
        owe_receipt();
    }
}

void DatagramLink::owe_receipt() noexcept {
    owes_receipt_ = true;
    join(context_.owing_, is_owing_);
}

void DatagramLink::send_receipt() noexcept {
    if (owes_receipt_ && is_open() && rail().datagrams->has_room()) {
        owes_receipt_ = false;
        DatagramHeader header{};
        header.number = queue_.received();
        header.serial = newest_;
        header.kind = DatagramHeader::receipt;
        post(header, encode(Receipt{arrived_, lent_, 0}), {});
    }
}

bool DatagramLink::tick() noexcept {
    if (flying_ > 0) {
        check_timer(exact_now());
    }
    if (std::exchange(newest_at_tick_, newest_) == newest_) {
        lend(0, 0);
    }
    return lent_ > 0 || (owes_receipt_ && is_possible_);
}

}  // namespace vrdma::verbs
