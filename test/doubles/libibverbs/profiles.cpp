// The adapters that the stand-in can play. Queue sizes and inline limits follow the providers in
// rdma-core. The counts are set by firmware, and these are usual ones.
#include <algorithm>
#include <bit>
#include <cstdlib>

#include "doubles/libibverbs/model.hpp"

namespace fabric {
namespace {

std::size_t round_up(std::size_t size, std::size_t unit) {
    return (size + unit - 1) / unit * unit;
}

std::size_t mlx5_bytes(const ibv_qp_init_attr& shape) {
    // An RC entry has room to bind a memory window, and a datagram's for its address.
    const std::size_t overhead = shape.qp_type == IBV_QPT_RC ? 192 : 64;
    const std::size_t data = std::max<std::size_t>(16, round_up(4 + shape.cap.max_inline_data, 16));
    return std::bit_ceil(shape.cap.max_send_wr * round_up(overhead + data, 64)) +
           (shape.srq != nullptr ? 0 : std::max(64U, 16 * std::bit_ceil(shape.cap.max_recv_wr)));
}

std::size_t bnxt_re_bytes(const ibv_qp_init_attr& shape) {
    return whole_pages(std::bit_ceil(shape.cap.max_send_wr + 129) * (128 + 16)) +
           (shape.srq != nullptr ? 0 : std::bit_ceil(shape.cap.max_recv_wr + 1) * 128);
}

std::size_t irdma_bytes(const ibv_qp_init_attr& shape) {
    const unsigned size = shape.cap.max_inline_data;
    const unsigned shift = (size > 8 ? 1 : 0) + (size > 39 ? 1 : 0);
    return whole_pages(32 * std::bit_ceil((shape.cap.max_send_wr << shift) + 258)) +
           whole_pages(32 * std::bit_ceil(shape.cap.max_recv_wr + 1)) + 64;
}

}  // namespace

std::size_t whole_pages(std::size_t size) {
    return round_up(size, 4096);
}

Profile usual_profile() {
    const char* text = std::getenv("VRDMA_TEST_PROFILE");
    const auto* found = std::ranges::find(profile_names, text != nullptr ? text : profile_names[0]);
    require(found != profile_names.end(), "VRDMA_TEST_PROFILE names a profile");
    return static_cast<Profile>(found - profile_names.begin());
}

void apply_profile(Nic& nic, Profile profile) {
    ibv_device_attr& limits = nic.limits;
    nic.profile = profile;
    limits.max_mr_size = UINT64_MAX;
    limits.atomic_cap = IBV_ATOMIC_HCA;
    if (profile == Profile::bnxt_re) {
        nic.max_inline = 96;
        limits.max_qp = limits.max_srq = 65536;
        limits.max_qp_wr = limits.max_srq_wr = 65406;
        limits.max_cqe = 1048575;
        limits.max_qp_rd_atom = limits.max_qp_init_rd_atom = 126;
    } else if (profile == Profile::irdma) {
        nic.max_inline = 101;
        limits.max_qp = 4096;
        limits.max_srq = limits.max_srq_wr = 0;
        limits.max_qp_wr = 4063;
        limits.max_cqe = 1048575;
        limits.max_qp_rd_atom = 127;
        limits.max_qp_init_rd_atom = 255;
        limits.atomic_cap = IBV_ATOMIC_NONE;
    } else {
        nic.max_inline = 316;
        limits.max_qp = 131072;
        limits.max_srq = 8388608;
        limits.max_qp_wr = 32768;
        limits.max_srq_wr = 32767;
        limits.max_cqe = 4194303;
        limits.max_qp_rd_atom = limits.max_qp_init_rd_atom = 16;
    }
}

std::size_t queue_pair_bytes(Profile profile, const ibv_qp_init_attr& shape) {
    if (profile == Profile::bnxt_re) {
        return whole_pages(bnxt_re_bytes(shape));
    }
    return whole_pages(profile == Profile::irdma ? irdma_bytes(shape) : mlx5_bytes(shape));
}

std::size_t completion_queue_bytes(Profile profile, std::size_t entries) {
    if (profile == Profile::irdma) {
        return whole_pages(2 * (entries + 1) * 32);
    }
    return whole_pages(std::bit_ceil(entries + 1) * (profile == Profile::bnxt_re ? 32 : 64));
}

std::size_t shared_queue_bytes(Profile profile, std::size_t entries) {
    return whole_pages(profile == Profile::bnxt_re ? std::bit_ceil(entries + 1) * 128
                                                   : std::bit_ceil(2 * entries + 1) * 32);
}

}  // namespace fabric
