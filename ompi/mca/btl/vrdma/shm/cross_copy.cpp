#include "shm/cross_copy.hpp"

#include <sys/prctl.h>
#include <sys/uio.h>

#include <system_error>

namespace vrdma::shm {
namespace {

// Below this, a second system call costs more than half of the copy saves.
constexpr std::size_t share_from = std::size_t{32} << 10U;

// An offer's word holds one of these, or else the number of an offer that is still open.
enum Word : std::uint64_t { unused, taken, written, not_written, first_number };

struct Offer {
    std::uint64_t number;
    std::uint64_t word;  // index in the door of the ring that carries this
    std::uint64_t from;
    std::uint64_t to;
    std::uint64_t size;
};

/// Ends on a cache line of the destination, so that the two writers share none.
std::size_t first_half(const Copy& copy) {
    return copy.size / 2 - (to_wire(copy.local) + copy.size / 2) % RingLayout::line;
}

}  // namespace

CrossCopy::CrossCopy(const Services& services) : services_(services) {
    if (services.settings.shm_cma) {
        // Yama otherwise keeps siblings out. It holds one setting for the process, and this is the
        // one that Open MPI's own shared-memory BTL makes and needs.
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    }
}

bool CrossCopy::works(Neighbour& peer) noexcept {
    if (peer.cma == Neighbour::Cma::untried) {
        // Reading the secret also shows that the process id means the same process to us.
        std::uint64_t secret = 0;
        const bool reached = services_.settings.shm_cma &&
                             move(peer, Direction::read, reinterpret_cast<std::byte*>(&secret),
                                  peer.card.base, sizeof secret) &&
                             secret == peer.card.secret;
        peer.cma = reached ? Neighbour::Cma::works : Neighbour::Cma::forbidden;
    }
    return peer.cma == Neighbour::Cma::works;
}

bool CrossCopy::move(Neighbour& peer, Direction direction, std::byte* local, std::uint64_t remote,
                     std::size_t size) noexcept {
    const auto call = direction == Direction::read ? process_vm_readv : process_vm_writev;
    for (std::size_t done = 0; done < size;) {  // the kernel stops at 2 GiB
        const iovec here{local + done, size - done};
        const iovec there{from_wire(remote + done), size - done};
        const ssize_t moved = call(peer.card.pid, &here, 1, &there, 1, 0);
        if (moved <= 0) {
            if (errno != EFAULT) {  // which concerns one buffer, such as a device's mapping
                peer.cma = Neighbour::Cma::forbidden;
            }
            services_.listener.fall_back("cross-memory attach: " +
                                         std::generic_category().message(errno));
            return false;
        }
        done += static_cast<std::size_t>(moved);
    }
    return true;
}

std::atomic<std::uint64_t>* CrossCopy::offer(Neighbour& peer, const Copy& copy) noexcept {
    if (copy.direction != Direction::read || copy.size < share_from || !peer.out) {
        return nullptr;
    }
    const std::size_t half = first_half(copy);
    const Offer offer{first_number + offers_made_, offers_made_ % Door::offer_count,
                      copy.remote + half, to_wire(copy.local + half), copy.size - half};
    ++offers_made_;
    std::atomic<std::uint64_t>& word = peer.out->door.offers[offer.word];
    std::byte* room = word.load() == unused ? peer.out->end.reserve(sizeof offer) : nullptr;
    if (room == nullptr) {
        return nullptr;
    }
    word.store(offer.number, std::memory_order_relaxed);
    std::memcpy(room, &offer, sizeof offer);
    peer.out->end.commit(tag::offer, sizeof offer);
    return &word;
}

bool CrossCopy::read_second_half(Neighbour& peer, const Copy& copy) noexcept {
    const std::size_t half = first_half(copy);
    return move(peer, Direction::read, copy.local + half, copy.remote + half, copy.size - half);
}

void CrossCopy::start(Neighbour& peer, Copy& copy) noexcept {
    std::atomic<std::uint64_t>* word = offer(peer, copy);
    bool done = move(peer, copy.direction, copy.local, copy.remote,
                     word != nullptr ? first_half(copy) : copy.size);
    if (word != nullptr) {
        std::uint64_t open = word->load();
        if (open < first_number || !word->compare_exchange_strong(open, unused)) {
            shared_.push_back({&peer, &copy, word, done});
            progress();
            return;
        }
        done = done && read_second_half(peer, copy);
    }
    copy.finish(done ? Result::done : Result::stage);
}

bool CrossCopy::consider(Neighbour& peer, Bytes message) noexcept {
    auto offer = decode<Offer>(message);
    if (!offer || offer->word >= Door::offer_count || offer->number < first_number) {
        return false;
    }
    std::atomic<std::uint64_t>& word = peer.in->door.offers[offer->word];
    if (works(peer) && word.compare_exchange_strong(offer->number, taken)) {
        const bool done =
            move(peer, Direction::write, from_wire(offer->from), offer->to, offer->size);
        word.store(done ? written : not_written, std::memory_order_release);
    }
    return true;
}

int CrossCopy::progress() noexcept {
    return static_cast<int>(std::erase_if(shared_, [this](const Shared& shared) {
        const std::uint64_t state = shared.word->load(std::memory_order_acquire);
        if (state == taken && !shared.peer->lost) {
            return false;
        }
        shared.word->store(unused, std::memory_order_relaxed);
        const bool done = shared.first_half_done &&
                          (state == written || read_second_half(*shared.peer, *shared.copy));
        shared.copy->finish(done ? Result::done : Result::stage);
        return true;
    }));
}

}  // namespace vrdma::shm
