#include "lanes/shm/segment.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <system_error>
#include <tuple>

#include "core/notice.hpp"
#include "cuda_reg/round_up.hpp"
#include "lanes/ring.hpp"
#include "lanes/shm/send_pool.hpp"

namespace vrdma::shm {
namespace {

using cuda_reg::whole_pages;

// A ring that is never used takes no memory, unless the kernel is set never to overcommit.
constexpr std::size_t spare_rings = 256;
constexpr std::size_t smallest_ring = std::size_t{8} << 10U;
constexpr std::size_t spare_ring = std::size_t{64} << 10U;
constexpr std::size_t grown_ring = std::size_t{64} << 10U;
constexpr std::size_t largest_ring = std::size_t{1} << 20U;
constexpr std::size_t few_ranks = 4;

std::uint64_t namespace_of(const std::string& kind) {
    struct stat status {};
    return stat(("/proc/self/ns/" + kind).c_str(), &status) == 0 ? status.st_ino : 0;
}

std::uint64_t node_key() {
    std::string machine;
    if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> machine)) {
        machine = "no boot id";
    }
    // Machines started from one snapshot share a boot id.
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    return std::hash<std::string>{}(machine + host.data() + ' ' +
                                    std::to_string(namespace_of("ipc")) + ' ' +
                                    std::to_string(geteuid())) |
           1U;
}

/// About 1 MiB of rings for each rank. A few ranks can afford that much for each ring. Its lines
/// have then left the reader's cache by the next lap, which makes messages of some KiB a fifth
/// faster.
std::size_t ring_capacity(const Settings& settings) {
    const std::size_t sharers = settings.local_ranks <= few_ranks ? 1 : settings.local_ranks;
    return settings.shm_ring_size.value_or(
        std::max(std::bit_floor(largest_ring / sharers), smallest_ring));
}

Rings lay_out(std::size_t count, std::size_t capacity, const Settings& settings) {
    // Among many ranks, a ring has half of its share until it grows.
    const std::size_t first = std::min(capacity / 2, smallest_ring);
    const bool grows = !settings.shm_ring_size && capacity < grown_ring &&
                       RingLayout::may_grow(first, grown_ring, settings.max_message);
    const std::size_t most = grows ? grown_ring : capacity;
    return {count, grows ? first : capacity, most,
            whole_pages(RingLayout::footprint(most, settings.max_message))};
}

/// Whether a peer's numbers are small enough that no sum or product of them overflows.
bool could_fit(const Rings& rings, std::uint64_t segment_size) {
    return rings.count <= UINT16_MAX && rings.stride <= segment_size &&
           std::has_single_bit(rings.capacity) && std::has_single_bit(rings.first_capacity) &&
           rings.first_capacity <= rings.capacity && rings.capacity < rings.stride;
}

constexpr std::size_t claims_offset = cuda_reg::round_up(sizeof(Header), alignof(RingClaim));

std::size_t rings_offset(std::size_t ring_count) {
    return whole_pages(claims_offset + ring_count * sizeof(RingClaim));
}

}  // namespace

Segment::Segment(const Settings& settings) {
    const Rings first = lay_out(settings.local_ranks, ring_capacity(settings), settings);
    const Rings spare =
        lay_out(spare_rings, std::min(ring_capacity(settings), spare_ring), settings);
    const std::size_t slot_stride = whole_pages(settings.chunk_size);
    const std::size_t size = rings_offset(first.count + spare.count) + first.bytes() +
                             spare.bytes() + SendPool::size_for(settings.max_message) +
                             settings.bounce_slots() * slot_stride;

    int segment = 0;
    try {
        std::tie(base_, segment) = make_shared_memory(size, true);
    } catch (const std::system_error& error) {
        throw Error({"no-segment", {std::to_string(size), error.what()}});
    }
    size_ = size;
    address_ = {node_key(), namespace_of("pid"), make_secret(), to_wire(base_.get()), segment,
                getpid()};
    new (base_.get()) Header{address_.secret,
                             first,
                             spare,
                             SendPool::size_for(settings.max_message),
                             settings.bounce_slots(),
                             slot_stride,
                             {},
                             {},
                             {},
                             {},
                             {}};
}

Segment::Segment(const Address& address)
    : address_(address),
      base_(attach_shared_memory(address.segment)),
      size_(base_.get_deleter().size) {
    if (header().secret != address.secret) {  // the id has gone to another segment since
        throw std::system_error(EIDRM, std::generic_category(), "shmat");
    }
    const Header& layout = header();
    const std::uint64_t most = size_;  // so that nothing below overflows
    if (!could_fit(layout.first, most) || !could_fit(layout.spare, most) ||
        layout.pool_size > most || layout.slot_count > UINT16_MAX || layout.slot_stride == 0 ||
        layout.slot_stride > most ||
        to_wire(slots()) + layout.slot_count * layout.slot_stride > to_wire(base_.get()) + most) {
        throw std::system_error(EBADMSG, std::generic_category(), "its header");
    }
    const std::size_t kept = rings_offset(claims().size());
    munmap(base_.get() + kept, size_ - kept);
    base_.get_deleter().size = kept;
}

Mapping Segment::map(const std::byte* start, std::size_t size) const {
    const std::size_t offset = to_wire(start) - to_wire(base_.get());
    assert(offset > 0 && offset + size <= size_);
    // System V has no way to attach a part.
    std::byte* whole = attach_shared_memory(address_.segment).release();
    munmap(whole, offset);
    munmap(whole + offset + size, size_ - offset - size);
    return {whole + offset, {size}};
}

std::span<RingClaim> Segment::claims() const noexcept {
    return {reinterpret_cast<RingClaim*>(base_.get() + claims_offset),
            header().first.count + header().spare.count};
}

void Segment::populate(std::byte* ring, std::size_t capacity) noexcept {
    constexpr int populate_write = 23;  // Linux 5.14 on; older kernels decline, and fault instead
    madvise(ring, whole_pages(capacity), populate_write);
}

void Segment::vacate(std::size_t claim) const noexcept {
    if (madvise(ring(claim), rings(claim).stride, MADV_REMOVE) != 0) {
        std::memset(ring(claim), 0, rings(claim).stride);
    }
    for (auto& offer : claims()[claim].offers) {
        offer = 0;
    }
    new (&claims()[claim].control) RingControl{};
    claims()[claim].state = RingClaim::vacant;
}

std::byte* Segment::ring(std::size_t claim) const noexcept {
    const std::size_t of_first = std::min<std::size_t>(claim, header().first.count);
    return base_.get() + rings_offset(claims().size()) + of_first * header().first.stride +
           (claim - of_first) * header().spare.stride;
}

}  // namespace vrdma::shm
