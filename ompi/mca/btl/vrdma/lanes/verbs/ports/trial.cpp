#include "lanes/verbs/ports/trial.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include "core/clock.hpp"

namespace vrdma::verbs {
namespace {

// A working loopback answers within microseconds. A busy machine may not run us for far longer.
constexpr Millis time_for_the_first(200);
constexpr Millis time_for_the_rest(2000);

/// A queue pair that is connected to itself, and works in the rail's flush page.
class Loopback {
  public:
    /// No call tells a device's inline limit. These are what mlx5, bnxt_re and irdma, and older
    /// devices take. Some providers grant less than they are asked for.
    explicit Loopback(Rail& rail) : rail_(rail), page_(*rail.flush_page) {
        for (const std::uint32_t size : {220, 96, 48, 0}) {
            ibv_qp_cap shape{rail.caps.message_depth, 1, 1, 1, size};
            try {
                qp_ = rail.make_queue_pair(shape, false, nullptr);
                inline_size = std::min(size, shape.max_inline_data);
                return;
            } catch (const std::system_error&) {
                if (size == 0) {
                    throw;
                }
            }
        }
    }

    /// Returns whether a plain send comes back. If not, as where loopback is switched off, nothing
    /// can be learnt. This and the next two throw std::system_error.
    bool connect() {
        constexpr std::uint8_t four_milliseconds = 10;
        ibv_qp_attr attributes{};
        attributes.ah_attr = rail_.port.path_to(rail_.port.address(), rail_.settings);
        attributes.dest_qp_num = qp_->qp_num;
        attributes.path_mtu = rail_.port.attributes.active_mtu;
        attributes.qp_access_flags = rail_.caps.has_atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0;
        attributes.max_dest_rd_atomic = attributes.max_rd_atomic = 1;
        attributes.timeout = four_milliseconds;
        attributes.retry_cnt = attributes.rnr_retry = 6;
        rail_.connect(qp_, attributes);
        return sends(1, 0, time_for_the_first);
    }

    bool sends_inline() {
        return std::ranges::all_of(std::array{1U, 4U, 8U}, [this](unsigned eighths) {
            return sends(inline_size * eighths / 8, IBV_SEND_INLINE, time_for_the_rest);
        });
    }

    bool fetches_and_adds() {
        constexpr std::uint64_t first = 0x0102030405060708;
        constexpr std::uint64_t addend = 0x1000000011;
        auto* words = reinterpret_cast<std::uint64_t*>(page_.data());
        words[0] = first;
        ibv_send_wr request{};
        request.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
        request.wr.atomic = {to_wire(words), addend, 0, page_.pin().remote_keys()[rail_.index]};
        return succeeds(request, piece_at(sizeof first, sizeof first), 1, time_for_the_rest) &&
               words[0] == first + addend && words[1] == first;
    }

    std::uint32_t inline_size = 0;

  private:
    [[nodiscard]] ibv_sge piece_at(std::size_t offset, std::uint32_t size) const {
        return {to_wire(page_.data() + offset), size, page_.pin().local_key(rail_.index)};
    }

    bool sends(std::uint32_t size, unsigned flags, Millis patience) {
        auto* const from = reinterpret_cast<std::uint8_t*>(page_.data());
        std::iota(from, from + size, 1);
        std::fill_n(from + size, size, 0);
        ibv_sge room = piece_at(size, size);
        ibv_recv_wr receive{0, nullptr, &room, 1};
        ibv_recv_wr* refused = nullptr;
        check("ibv_post_recv", ibv_post_recv(qp_.get(), &receive, &refused));
        ibv_send_wr request{};
        request.opcode = IBV_WR_SEND_WITH_IMM;
        request.send_flags = flags;
        return succeeds(request, piece_at(0, size), 2, patience) &&
               std::equal(from, from + size, from + size);
    }

    bool succeeds(ibv_send_wr request, ibv_sge piece, int completions, Millis patience) {
        request.send_flags |= IBV_SEND_SIGNALED;
        request.sg_list = &piece;
        request.num_sge = 1;
        ibv_send_wr* refused = nullptr;
        check("ibv_post_send", ibv_post_send(qp_.get(), &request, &refused));
        for (const Millis deadline = now() + patience; completions > 0;) {
            const bool is_late = now() > deadline;
            ibv_wc done{};
            const int count = ibv_poll_cq(qp_->send_cq, 1, &done);
            if (count < 0 || done.status != IBV_WC_SUCCESS || (count == 0 && is_late)) {
                return false;
            }
            completions -= count;
            std::this_thread::yield();
        }
        return true;
    }

    Rail& rail_;
    const cuda_reg::Region& page_;
    Qp qp_;
};

}  // namespace

void try_out(Rail& rail, Listener& listener) {
    std::optional<Loopback> loopback(std::in_place, rail);
    Capabilities& caps = rail.caps;
    caps.inline_size = loopback->inline_size;
    const auto give_up = [&](const char* feature) {
        listener.warn({"faulty-provider", {rail.port.name, feature}});
    };
    try {
        bool works = loopback->connect();
        if (works && caps.inline_size > 0 && !loopback->sends_inline()) {
            caps.inline_size = 0;
            give_up("inline sends");
            works = loopback.emplace(rail).connect();
        }
        if (works && caps.has_atomics && !loopback->fetches_and_adds()) {
            caps.has_atomics = false;
            give_up("atomic operations");
        }
        if (!works) {
            listener.log(rail.port.name + " has no loopback, so its provider is taken on trust");
        }
    } catch (const std::system_error& error) {
        listener.log(rail.port.name + " could not be tried over loopback: " + error.what());
    }
    loopback.reset();
    while (rail.poll() > 0) {  // not every provider takes a destroyed queue pair's completions out
        rail.next_completion();
    }
}

}  // namespace vrdma::verbs
