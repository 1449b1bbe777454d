#include "verbs/budget.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <bit>

#include "core/sized_pools.hpp"
#include "verbs/datagram_port.hpp"
#include "verbs/message_queue.hpp"

namespace vrdma::verbs {
namespace {

using cuda_reg::whole_pages;

constexpr std::size_t smallest_bounce_buffer = std::size_t{16} << 10U;

std::string in_kib(std::size_t size) {
    return size == SIZE_MAX ? "unlimited" : std::to_string((size + 1023) >> 10U) + " KiB";
}

}  // namespace

Budget::Budget(const Settings& settings, std::size_t rails) : settings_(settings), rails_(rails) {
    if (rlimit limit{}; getrlimit(RLIMIT_MEMLOCK, &limit) == 0) {
        memlock_ = limit.rlim_cur;
    }
    share_ = std::min(memlock_, settings.max_registered.value_or(SIZE_MAX)) / rails;
}

std::size_t Budget::packet_size() const noexcept {
    return sizeof(PacketHeader) + settings_.max_message;
}

std::size_t Budget::receive_buffers() const noexcept {
    return settings_.receive_buffers.value_or(
        std::clamp<std::size_t>(share_ / 4 / rails_ / packet_size(), 4, 512));
}

cuda_reg::Pool::Shape Budget::bounce_buffers(Access access) const noexcept {
    cuda_reg::Pool::Shape shape = bounce_shape(settings_, access);
    // Under the usual limit of 8 MiB, one rail keeps chunks of the default size.
    shape.buffer_size =
        std::min(shape.buffer_size, std::max(std::bit_floor(share_ / 16), smallest_bounce_buffer));
    return shape;
}

std::size_t Budget::need() const noexcept {
    const std::size_t each_rail =
        whole_pages(DatagramPort::footprint) +
        whole_pages(receive_buffers() * ReceiveQueue::stride(packet_size()));
    const std::size_t pools = SizedPools::least_bytes(packet_size()) +
                              2 * whole_pages(bounce_buffers(Access::none).buffer_size) +
                              whole_pages(1);  // for the results of atomic operations
    return rails_ * (rails_ * each_rail + pools);
}

void Budget::refuse(const std::string& ports) const {
    if (settings_.receive_buffers) {
        throw BadParameter("receive_buffers", std::to_string(*settings_.receive_buffers),
                           "auto, or as many as can be pinned: these need " + in_kib(need()) +
                               " in all, and the limit is " + in_kib(share_ * rails_));
    }
    if (settings_.max_registered.value_or(SIZE_MAX) < need()) {
        throw BadParameter("max_registered", std::to_string(*settings_.max_registered),
                           "auto, or at least " + in_kib(need()) + " for " + ports);
    }
    throw Error({"no-locked-memory", {ports, in_kib(memlock_), in_kib(need())}});
}

}  // namespace vrdma::verbs
