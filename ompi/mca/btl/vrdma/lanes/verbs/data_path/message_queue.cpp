#include "lanes/verbs/data_path/message_queue.hpp"

#include <utility>

namespace vrdma::verbs {
namespace {

constexpr unsigned loan_bits = 8;
// An acknowledgement may wait for two ticks, and for the peer's background thread.
constexpr Millis first_timeout(50);
constexpr Millis longest_timeout(800);

}  // namespace

std::uint32_t MessageQueue::attach(Connection& connection) noexcept {
    detach(false);
    repeats_ = {};
    connection_ = &connection;
    credit_ = window_ = connection.remote.window;
    post_packets();
    return next_ - acknowledged_;
}

void MessageQueue::detach(bool failed) noexcept {
    if (connection_ != nullptr && (failed || last_acknowledgement_) && received_ != 0) {
        ++owed_;
    }
    connection_ = nullptr;
    last_acknowledgement_.reset();
    posted_ = acknowledged_;
    unposted_ = packets_.front();
}

void MessageQueue::discard() noexcept {
    release(next_ - acknowledged_, 0);
    owed_ = 0;
    end_loan();
}

void MessageQueue::on_completion(Connection& connection, std::uint32_t number) noexcept {
    assert(number - connection.completed <= connection.outstanding());
    connection.rail.sends_in_flight -= number - std::exchange(connection.completed, number);
    if (&connection == connection_ && last_acknowledgement_ == number) {
        last_acknowledgement_.reset();
    }
    post_packets();
}

void MessageQueue::send(cuda_reg::Buffer& buffer, Tag tag, std::size_t size) noexcept {
    Packet* packet = append(buffer, tag, size);
    unposted_ = unposted_ != nullptr ? unposted_ : packet;
    post_packets();
}

void MessageQueue::post_packets() noexcept {
    for (; unposted_ != nullptr && can_post(); unposted_ = unposted_->next) {
        post(unposted_, posted_++);
    }
    for (; unposted_ != nullptr && can_post_datagram(unposted_->size);
         unposted_ = unposted_->next) {
        const bool is_last = posted_ + 1 - acknowledged_ == link_.window();
        unposted_->header.flags |= is_last ? PacketHeader::out_of_credit : 0;
        link_.post({reinterpret_cast<std::byte*>(&unposted_->header), unposted_->size}, posted_++);
    }
}

std::uint32_t MessageQueue::start_datagrams() noexcept {
    const std::uint32_t repeated = posted_ - acknowledged_;
    detach(false);
    repeats_ = {};
    post_packets();
    return repeated;
}

std::uint32_t MessageQueue::repeat_datagrams() noexcept {
    if (std::exchange(acknowledged_at_repeat_, acknowledged_) != acknowledged_) {
        repeats_ = {};
    }
    if (connection_ != nullptr || !awaits_acknowledgement() || now() < repeats_.due) {
        return 0;
    }
    repeats_.note_try(now(), first_timeout, longest_timeout);
    if (repeats_.tries == 1) {
        return 0;  // that only starts the clock
    }
    unposted_ = packets_.front();
    return std::exchange(posted_, acknowledged_) - acknowledged_;
}

MessageQueue::Arrival MessageQueue::on_datagram(Rail& rail, std::uint32_t immediate,
                                                Bytes packet) noexcept {
    if (!packet.empty() && static_cast<std::int32_t>(immediate - received_) > 0) {
        return Arrival::early;
    }
    const Arrival arrival = on_packet(rail, immediate, packet);
    post_packets();
    return arrival;
}

MessageQueue::Arrival MessageQueue::on_odd_packet(std::uint32_t immediate, Bytes packet) noexcept {
    if (packet.empty()) {
        release(((immediate >> loan_bits) - acknowledged_) & (UINT32_MAX >> loan_bits),
                immediate & UINT8_MAX);
        return Arrival::acknowledgement;
    }
    if (static_cast<std::int32_t>(immediate - received_) >= 0) {
        return Arrival::nonsense;
    }
    ++owed_;  // our last acknowledgement was lost
    return Arrival::duplicate;
}

void MessageQueue::return_credit(Rail& rail, bool wants_more) noexcept {
    if (lender_ != &rail) {
        end_loan();
    }
    if ((wants_more && connection_ != nullptr) || loan_ > 0) {
        lender_ = &rail;
        loan_ = rail.lend(loan_, owed_);
    }
    acknowledge();
}

void MessageQueue::end_loan() noexcept {
    if (lender_ != nullptr) {
        std::exchange(lender_, nullptr)->take_back(std::exchange(loan_, 0));
    }
}

void MessageQueue::acknowledge() noexcept {
    if (can_post()) {
        post(nullptr, received_ << loan_bits | loan_);
        last_acknowledgement_ = connection_->requests;
    } else if (can_post_datagram(0)) {
        link_.post({}, received_ << loan_bits | loan_);
    } else {
        return;
    }
    owed_ = owed_bytes_ = 0;
    owed_at_tick_ = false;
}

bool MessageQueue::tick() noexcept {
    post_packets();
    // Wait one tick before a bare acknowledgement, in case a reply can carry it.
    if (owes_acknowledgement() && std::exchange(owed_at_tick_, true)) {
        acknowledge();
    }
    // Take back lent credit once the peer has sent nothing for a tick, and none of its packets can
    // still be waiting.
    const bool heard = std::exchange(received_at_tick_, received_) != received_;
    if (lender_ != nullptr && heard) {
        lender_empty_at_tick_ = lender_->times_empty;
    } else if (lender_ != nullptr &&
               (lender_->times_empty != lender_empty_at_tick_ || lender_->gone)) {
        end_loan();
    }
    if (awaits_acknowledgement() || owes_acknowledgement() || lender_ != nullptr) {
        return true;
    }
    credit_ = window_;
    // Unsignalled sends count against the rail's limit until a later one completes, so an idle peer
    // must signal one.
    if (connection_ != nullptr && connection_->signalled != connection_->requests &&
        4 * connection_->rail.sends_in_flight >= connection_->rail.caps.max_sends) {
        acknowledge();
    }
    return false;
}

bool MessageQueue::flush() noexcept {
    if (connection_ == nullptr && owes_acknowledgement()) {
        acknowledge();  // or the peer would repeat its datagrams until it hears that we have left
    }
    if (!awaits_acknowledgement()) {
        return true;
    }
    // The peer may have left MPI and send no more acknowledgements. Its device still completes a
    // signalled send.
    if (unposted_ == nullptr && can_post() && connection_->signalled != connection_->requests) {
        acknowledge();
    }
    return connection_ != nullptr && unposted_ == nullptr && connection_->outstanding() == 0;
}

bool MessageQueue::flush_all() noexcept {
    if (owes_acknowledgement()) {
        acknowledge();
    }
    return flush() && !owes_acknowledgement() && !last_acknowledgement_;
}

}  // namespace vrdma::verbs
