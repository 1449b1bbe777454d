#include "lanes/shm/cross_copy.hpp"

#include <algorithm>
#include <utility>

#include "core/memory_checker.hpp"

namespace vrdma::shm {
namespace {

// Below this, a second system call costs more than half of the copy saves.
constexpr std::size_t share_from = std::size_t{32} << 10U;
// A batch of this many bytes is large enough that the system call's own cost no longer matters.
constexpr std::size_t batch_bytes = std::size_t{512} << 10U;
// Up to this, copying through the ring twice beats the kernel, which pins the pages of each copy.
constexpr std::size_t enclose_up_to = std::size_t{2} << 10U;
// An owner that is polling answers an offer well within `patience`. One that does not gets no offer
// for some batches. Their number doubles with each miss in a row, as one may be just an interrupt.
constexpr std::chrono::microseconds patience(3);
constexpr unsigned looks_before_patience = 16;
constexpr unsigned most_misses_counted = 6;

// An offer's word holds one of these, or else the number of an offer that is still open.
enum Word : std::uint64_t { unused, taken, made, not_made, refused, first_number };

enum class Task : std::uint16_t { read, write, unpack, pack };

/// Followed by `count` Ranges as the owner sees them, and then by their data if it is to
/// unpack that, or by room for it if it is to pack.
struct Offer {
    std::uint64_t number;
    std::uint32_t word;  // index in the claim of the ring that carries this
    std::uint16_t count;
    Task task;
};

constexpr std::size_t offer_size(std::size_t ranges, std::size_t data) {
    return sizeof(Offer) + ranges * sizeof(Range) + data;
}

/// Ends on a page of the destination, so that the two writers neither pin nor write the same one.
std::size_t first_half(const Copy& copy) {
    const std::size_t page = cuda_reg::whole_pages(1);
    const std::uint64_t to = copy.direction == Direction::read ? to_wire(copy.local) : copy.remote;
    return copy.size < 2 * page ? copy.size : copy.size / 2 - (to + copy.size / 2) % page;
}

/// Ranks that exchange data are both busy. Sharing only now and then would be worst of all, as each
/// change of hands drags a buffer from one core's cache to the other's.
bool has_time(LocalPeer& owner, const Copy& copy) {
    constexpr unsigned one_way_copies_needed = 8;
    owner.long_copy_backoff =
        copy.peers_are_busy ? one_way_copies_needed : std::max(owner.long_copy_backoff, 1U) - 1;
    return owner.long_copy_backoff == 0;
}

/// Whether the sizes add up to exactly so much.
bool add_up_to(std::span<const Range> ranges, std::size_t total) {
    for (const Range& range : ranges) {
        if (range.size > total) {
            return false;
        }
        total -= range.size;
    }
    return total == 0;
}

}  // namespace

CrossCopy::CrossCopy(const Services& services)
    : listener_(services.listener),
      is_core_wanted_(services.is_core_wanted),
      in_background_(services.in_background),
      cma_(services),
      most_copies_(std::min(Cma::most_ranges,
                            (services.settings.max_message - sizeof(Offer)) / sizeof(Range))) {}

bool CrossCopy::may_join(const LocalPeer& peer, const Copy& copy) const noexcept {
    const Batch& batch = gathering_;
    const bool to_enclose = batch.are_short && peer.short_copy_backoff == 0;
    return batch.peer == &peer && batch.copies.front()->direction == copy.direction &&
           (!to_enclose ||
            offer_size(batch.count + 1, batch.bytes + copy.size) <= peer.max_message);
}

void CrossCopy::start(LocalPeer& peer, Copy& copy) noexcept {
    if (gathering_.count > 0 && !may_join(peer, copy)) {
        start_batch();
    }
    gathering_.peer = &peer;
    gathering_.copies.push(copy);
    ++gathering_.count;
    gathering_.bytes += copy.size;
    const bool is_one_sided =
        copy.direction == Direction::write || copy.handle.access == Access::all;
    gathering_.are_short &= is_one_sided && copy.size <= enclose_up_to;
    // A message's read waits only within a progress call, for the messages behind the one that
    // asked for it. Any other copy that follows another waits for the flush that must come.
    const bool after_another = std::exchange(busy_, true);
    const bool more_to_come =
        is_one_sided ? after_another
                     : peer.in && peer.in->end.is_reading() && peer.in->end.has_message();
    if (!more_to_come || gathering_.count == most_copies_ || gathering_.bytes >= batch_bytes) {
        start_batch();
    }
}

std::span<Range> CrossCopy::list(const Batch& batch, Part part, Ranges& ranges) noexcept {
    std::size_t count = 0;
    for (const Copy* copy = batch.copies.front(); copy != nullptr; copy = copy->next) {
        const std::size_t begin = part == Part::second_halves ? first_half(*copy) : 0;
        const std::size_t end = part == Part::first_halves ? first_half(*copy) : copy->size;
        if (begin < end) {
            ranges[count++] = {to_wire(copy->local) + begin, copy->remote + begin, end - begin};
        }
    }
    return std::span(ranges).first(count);
}

bool CrossCopy::move(const Batch& batch, Part part) noexcept {
    Ranges ranges;
    return cma_.move(*batch.peer, batch.copies.front()->direction, list(batch, part, ranges));
}

bool CrossCopy::offer(Batch& batch, Part part) noexcept {
    Ranges storage;
    const std::span ranges = list(batch, part, storage);
    const bool encloses = part == Part::whole;
    const bool reads = batch.copies.front()->direction == Direction::read;
    const Task halves = reads ? Task::write : Task::read;
    const Task whole = reads ? Task::pack : Task::unpack;
    const Offer offer{first_number + offers_made_,
                      static_cast<std::uint32_t>(offers_made_ % RingClaim::offer_count),
                      static_cast<std::uint16_t>(ranges.size()), encloses ? whole : halves};
    ++offers_made_;
    const std::size_t size = offer_size(ranges.size(), encloses ? batch.bytes : 0);
    auto& ring = *batch.peer->out;
    std::atomic<std::uint64_t>& word = ring.claim.offers[offer.word];
    const bool possible =
        !ranges.empty() && size <= batch.peer->max_message && word.load() == unused;
    std::byte* room = possible ? ring.end.reserve(size) : nullptr;
    if (room == nullptr) {
        return false;
    }
    // The owner polls the record's first line, so that is written last, and with no pause.
    for (Range& range : ranges) {
        std::swap(range.local, range.remote);
    }
    word.store(offer.number, std::memory_order_relaxed);
    std::byte* data = room + offer_size(ranges.size(), 0);
    batch.enclosed = data;
    batch.position = ring.end.position();
    for (const Range& range : ranges.first(offer.task == Task::unpack ? ranges.size() : 0)) {
        ring.end.copy_in(std::exchange(data, data + range.size),
                         {from_wire(range.remote), range.size});
    }
    copy_bytes(room + sizeof offer, std::as_bytes(ranges));
    std::memcpy(room, &offer, sizeof offer);
    ring.end.commit(tag::offer, size);
    batch.offered = part;
    batch.word = &word;
    return true;
}

std::size_t CrossCopy::finish_offers() noexcept {
    return offered_.empty()
               ? 0
               : std::erase_if(offered_, [this](Batch& batch) { return try_finish(batch); });
}

void CrossCopy::start_batch() noexcept {
    finish_offers();  // which frees their words
    Batch batch = std::exchange(gathering_, {});
    LocalPeer& peer = *batch.peer;
    const bool backs_off = batch.are_short && peer.short_copy_backoff > 0;
    peer.short_copy_backoff -= backs_off ? 1 : 0;
    const bool is_enclosed = batch.are_short && !backs_off && offer(batch, Part::whole);
    if (!is_enclosed && batch.bytes >= share_from && !is_core_wanted_ &&
        has_time(peer, *batch.copies.front()) && offer(batch, Part::second_halves)) {
        batch.own_part_done = move(batch, Part::first_halves);
    }
    if (batch.word == nullptr) {
        finish(batch, move(batch, Part::whole));
    } else if (batch.offered == Part::whole || !try_finish(batch)) {
        offered_.push_back(batch);
    }
}

/// Reading the clock would delay most answers, which come within a few looks.
bool CrossCopy::is_overdue(Batch& batch) const noexcept {
    if (++batch.looks < looks_before_patience) {
        return false;
    }
    const Clock::time_point time = Clock::now();
    if (batch.looks == looks_before_patience) {
        batch.deadline = time + patience * offered_.size();
    }
    return time >= batch.deadline;
}

bool CrossCopy::take_enclosed(const Batch& batch) noexcept {
    if (batch.offered != Part::whole || batch.copies.front()->direction != Direction::read) {
        return true;
    }
    const RingWriter& ring = batch.peer->out->end;
    if (ring.position() - batch.position > ring.capacity()) {
        return false;
    }
    const std::byte* data = batch.enclosed;
    for (const Copy* copy = batch.copies.front(); copy != nullptr; copy = copy->next) {
        copy_bytes(copy->local, {std::exchange(data, data + copy->size), copy->size});
    }
    return true;
}

bool CrossCopy::try_finish(Batch& batch) noexcept {
    std::uint64_t state = batch.word->load(std::memory_order_acquire);
    if (state >= first_number) {
        const bool may_wait = batch.offered == Part::whole;
        if ((may_wait && !is_overdue(batch)) ||
            !batch.word->compare_exchange_strong(state, unused)) {
            return false;
        }
        if (may_wait) {
            unsigned& misses = batch.peer->offers_missed;
            misses = std::min(misses + 1, most_misses_counted);
            batch.peer->short_copy_backoff = 1U << misses;
        }
    } else if (state == taken && !batch.peer->lost) {
        return false;
    } else {
        batch.word->store(unused, std::memory_order_relaxed);
        batch.peer->offers_missed = 0;
    }
    // A copy that was refused is retried by staging, which checks it against its window and reports
    // the error.
    finish(batch, batch.own_part_done && state != refused &&
                      ((state == made && take_enclosed(batch)) || move(batch, batch.offered)));
    return true;
}

void CrossCopy::finish(Batch& batch, bool done) noexcept {
    while (Copy* copy = batch.copies.pop()) {
        copy->finish(done ? Result::done : Result::needs_staging);
    }
}

int CrossCopy::progress() noexcept {
    const int launched = gathering_.count > 0 ? 1 : 0;
    if (launched != 0) {
        start_batch();
    }
    // An owner may die with its part half done.
    if (++polls_ == 0 && probe_ticker_.due()) [[unlikely]] {
        for (const Batch& batch : offered_) {
            batch.peer->lane.probe(*batch.peer);
        }
    }
    const std::size_t ended = finish_offers();
    busy_ = !offered_.empty();
    return launched + static_cast<int>(ended);
}

bool CrossCopy::consider(LocalPeer& peer, Bytes message) noexcept {
    auto offer = decode_front<Offer>(message);
    if (!offer || offer->word >= RingClaim::offer_count || offer->number < first_number ||
        offer->task > Task::pack || offer->count > Cma::most_ranges ||
        message.size() < offer_size(offer->count, 0)) {
        return false;
    }
    Ranges storage;
    const std::span ranges = std::span(storage).first(offer->count);
    copy_bytes(std::as_writable_bytes(ranges).data(),
               message.subspan(sizeof(Offer), ranges.size_bytes()));
    Bytes data = message.subspan(offer_size(ranges.size(), 0));
    const bool encloses = offer->task >= Task::unpack;
    if (encloses && !add_up_to(ranges, data.size())) {
        return false;
    }
    std::atomic<std::uint64_t>& word = peer.in->claim.offers[offer->word];
    prefetch_to_write(reinterpret_cast<const std::byte*>(&word));
    // The background thread would take the time from a program that computes. Memcheck would
    // complain of any padding in the data that we wrote to the peer.
    const bool declines =
        in_background_ || (offer->task == Task::write && MemoryChecker::get().is_valgrind());
    // This check comes before the word is taken, so that the sender has little time to fetch the
    // word's line back before the answer is in it.
    const bool is_allowed = !encloses || std::ranges::all_of(ranges, [this](const Range& range) {
        return listener_.is_writable(range.local, range.size);
    });
    if (declines || !(encloses || works(peer)) ||
        !word.compare_exchange_strong(offer->number, is_allowed ? taken : refused) || !is_allowed) {
        return true;
    }
    bool done = true;
    if (encloses) {
        for (const Range& range : ranges) {
            std::byte* window = from_wire(range.local);
            offer->task == Task::unpack
                ? copy_bytes(window, data.first(range.size))
                : copy_bytes(const_cast<std::byte*>(data.data()), {window, range.size});
            data = data.subspan(range.size);
        }
    } else {
        done =
            cma_.move(peer, offer->task == Task::read ? Direction::read : Direction::write, ranges);
    }
    word.store(done ? made : not_made, std::memory_order_release);
    return true;
}

}  // namespace vrdma::shm
