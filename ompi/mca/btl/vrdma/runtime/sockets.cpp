#include "runtime/sockets.hpp"

#include "openmpi/modex.hpp"
#include "openmpi/mpi.hpp"
#include "openmpi/other_btls.hpp"
#include "runtime/runtime.hpp"

namespace vrdma::mca {
namespace {

class BtlSocket final : public tcp::Socket {
  public:
    BtlSocket(PeerId id, mca_btl_base_module_t* btl, mca_btl_base_endpoint_t* route)
        : id_(id), btl_(btl), route_(route) {}

    [[nodiscard]] std::size_t longest_packet() const noexcept override {
        return btl_->btl_max_send_size;
    }

    std::byte* reserve(std::size_t size) noexcept override {
        reserved_ = btl_->btl_alloc(btl_, route_, MCA_BTL_NO_ORDER, size,
                                    MCA_BTL_DES_FLAGS_PRIORITY | MCA_BTL_DES_FLAGS_BTL_OWNERSHIP |
                                        MCA_BTL_DES_SEND_ALWAYS_CALLBACK);
        return reserved_ != nullptr
                   ? static_cast<std::byte*>(reserved_->des_segments->seg_addr.pval)
                   : nullptr;
    }

    bool send() noexcept override {
        reserved_->des_cbdata = this;
        reserved_->des_cbfunc = [](mca_btl_base_module_t*, mca_btl_base_endpoint_t*,
                                   mca_btl_base_descriptor_t* sent, int /*status*/) {
            --static_cast<BtlSocket*>(sent->des_cbdata)->unsent;
        };
        ++unsent;
        return btl_->btl_send(btl_, route_, reserved_, tag::tcp) >= 0;
    }

    bool put(std::uint64_t source, std::uint64_t target, std::size_t size) noexcept override {
        constexpr std::size_t longest = std::size_t{1} << 30U;  // the BTL counts bytes in 32 bits
        const auto on_sent = [](mca_btl_base_module_t*, mca_btl_base_endpoint_t*, void* /*data*/,
                                mca_btl_base_registration_handle_t*, void* self, void* /*unused*/,
                                int /*status*/) { --static_cast<BtlSocket*>(self)->unsent; };
        for (std::size_t done = 0; done < size; done += longest) {
            ++unsent;
            if (btl_->btl_put(btl_, route_, from_wire(source + done), target + done, nullptr,
                              nullptr, std::min(size - done, longest), 0, MCA_BTL_NO_ORDER, on_sent,
                              this, nullptr) != OPAL_SUCCESS) {
                return false;
            }
        }
        return true;
    }

    /// MPI_Finalize holds the ranks of a job back until all have called it. A session's end does
    /// not.
    [[nodiscard]] Parting parting() const noexcept override {
        if (job_of(id_) != OPAL_PROC_MY_NAME.jobid || ompi_async_mpi_finalize ||
            ompi_mpi_state == OMPI_MPI_STATE_NOT_INITIALIZED) {
            return Parting::unknown;
        }
        return ompi_mpi_state < OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT ? Parting::too_early
                                                                                : Parting::in_time;
    }

  private:
    const PeerId id_;
    mca_btl_base_module_t* const btl_;
    mca_btl_base_endpoint_t* const route_;
    mca_btl_base_descriptor_t* reserved_ = nullptr;
};

void on_packet(Bytes packet) noexcept {
    const auto header = decode_front<tcp::Header>(packet);
    Peer* from = header && runtime != nullptr ? find_peer(name_of(header->from)) : nullptr;
    if (tcp::TcpLane* lane = from != nullptr ? runtime->transport.lanes().tcp() : nullptr;
        lane != nullptr && &from->lane == lane) {
        const std::scoped_lock guard(runtime->transport.lock());
        lane->on_packet(*from, packet);
    }
}

}  // namespace

bool listen_to_sockets() {
    ompi::take_messages<on_packet>(tag::tcp);
    return !modules_of("tcp").empty();
}

/// The BTL has a module for each network interface. Only one is used, so that order is kept.
std::unique_ptr<tcp::Socket> socket_to(PeerId id) {
    opal_proc_t* process = opal_proc_for_name(name_of(id));
    for (mca_btl_base_module_t* btl : modules_of("tcp")) {
        mca_btl_base_endpoint_t* route = nullptr;
        if (btl->btl_add_procs(btl, 1, &process, &route, nullptr) == OPAL_SUCCESS &&
            route != nullptr) {
            return std::make_unique<BtlSocket>(id, btl, route);
        }
    }
    return nullptr;
}

}  // namespace vrdma::mca
