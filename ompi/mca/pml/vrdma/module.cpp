// The module's life, its processes and its communicators.
#include "ompi/mca/pml/vrdma/module.hpp"

#include <climits>

#include "ompi/mca/pml/vrdma/packing.hpp"
#include "ompi/mca/pml/vrdma/request.hpp"
#include "ompi/mca/pml/vrdma/stream_key.hpp"
#include "ompi/mca/pml/vrdma/timing/timing.hpp"
#include "ompi/mca/pml/vrdma/waits.hpp"
#include "openmpi/component.hpp"
#include "openmpi/modex.hpp"
#include "openmpi/other_btls.hpp"
#include "patches/request_functions.hpp"
#include "reports/report.hpp"
#include "runtime/device_copies.hpp"
#include "runtime/runtime.hpp"
#include "runtime/sockets.hpp"

namespace vrdma::pml {

matching::Matcher* matcher = nullptr;

namespace {

mca_pml_base_module_t module;

class RemoteGroup final : public matching::Group {
  public:
    explicit RemoteGroup(ompi_communicator_t& comm) : comm_(comm) {}

    [[nodiscard]] int size() const noexcept override {
        return comm_.c_remote_group->grp_proc_count +
               (OMPI_COMM_IS_INTER(&comm_) ? comm_.c_local_group->grp_proc_count : 0);  // NOLINT
    }
    [[nodiscard]] PeerId peer_id(int rank) const noexcept override {
        return mca::id_of(std::apply(ompi_group_get_proc_name, place_of(rank)));
    }
    [[nodiscard]] std::string name() const override {
        const bool is_named = (comm_.c_flags & OMPI_COMM_NAMEISSET) != 0;
        if (is_named) {
            return static_cast<const char*>(comm_.c_name);
        }
        if (members_.empty()) {
            std::vector<PeerId> ids(size());
            std::ranges::generate(ids, [this, rank = 0]() mutable { return peer_id(rank++); });
            members_ = list_of_ranks(std::move(ids));
        }
        return "communicator " + std::to_string(ompi::index_of(comm_)) + " of " + members_;
    }
    Peer* find_peer(int rank) noexcept override {
        // Only once Open MPI has an object for a process can it name its host.
        return mca::find_peer(std::apply(ompi_group_peer_lookup, place_of(rank))->super.proc_name);
    }
    [[nodiscard]] bool returns_errors() const noexcept override {
        return comm_.error_handler != &ompi_mpi_errors_are_fatal.eh;
    }
    [[nodiscard]] std::uint32_t epoch() const noexcept override { return ompi::epoch_of(comm_); }
    void mark_revoked() noexcept override { ompi::mark_revoked(comm_); }

  private:
    /// The group that has this rank, and its rank there.
    [[nodiscard]] std::pair<ompi_group_t*, int> place_of(int rank) const noexcept {
        const int remote = comm_.c_remote_group->grp_proc_count;
        return rank < remote ? std::pair(comm_.c_remote_group, rank)
                             : std::pair(comm_.c_local_group, rank - remote);
    }

    ompi_communicator_t& comm_;
    mutable std::string members_;  // once a report has asked
};

int add_comm(ompi_communicator_t* comm) noexcept {
    const std::uint32_t index = ompi::index_of(*comm);
    if (index > matching::Contexts::max_index) {
        return OMPI_ERR_OUT_OF_RESOURCE;
    }
    auto group = std::make_unique<RemoteGroup>(*comm);
    comm->c_pml_comm = reinterpret_cast<mca_pml_comm_t*>(
        &matcher->open(index, ompi::global_name_of(*comm), comm->c_my_rank, std::move(group)));
    heed_stream_key(*comm);
    return OMPI_SUCCESS;
}

int del_comm(ompi_communicator_t* comm) noexcept {
    if (matcher != nullptr && comm->c_pml_comm != nullptr) {
        // The job is ending. Its last messages may show that the ranks have made different calls.
        if (comm == MPI_COMM_WORLD) {
            mca::runtime->transport.progress();
        }
        matcher->close(context_of(comm));
    }
    comm->c_pml_comm = nullptr;
    return OMPI_SUCCESS;
}

/// An intercommunicator's collectives run on a communicator of each side too.
void revoke(ompi_communicator_t* comm) {
    matcher->revoke(context_of(comm));
    if (OMPI_COMM_IS_INTER(comm)) {  // NOLINT: Open MPI's macro
        matcher->revoke(context_of(comm->c_local_comm));
    }
}

void on_error(mca_btl_base_module_t* btl, std::int32_t flags, opal_proc_t* culprit,
              char* summary) noexcept {
    if (tcp::TcpLane* tcp =
            mca::runtime != nullptr ? mca::runtime->transport.lanes().tcp() : nullptr;
        tcp != nullptr && culprit != nullptr &&
        std::ranges::count(mca::modules_of("tcp"), btl) > 0) {
        tcp->on_failure(mca::id_of(culprit->proc_name));
        return;
    }
    // Other BTLs, which only windows use, also call this to announce what they can do.
    if ((flags & MCA_BTL_ERROR_FLAGS_FATAL) == 0) {
        return;
    }
    if (ompi_mpi_state < OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT) {
        ompi_mpi_errors_are_fatal_comm_handler(nullptr, nullptr, summary);
    } else if (culprit == nullptr && btl->btl_component->btl_progress == mca::progress) {
        std::_Exit(EXIT_FAILURE);  // it is too late for a handler, but the job has not succeeded
    }
}

int add_procs(ompi_proc_t** procs, std::size_t count) noexcept {
    if (count == 0) {
        return OMPI_SUCCESS;
    }
    int result = mca_pml_base_pml_check_selected("vrdma", procs, count);
    if (result == OMPI_SUCCESS) {
        opal_bitmap_t reachable;
        OBJ_CONSTRUCT(&reachable, opal_bitmap_t);  // NOLINT: Open MPI's macro
        opal_bitmap_init(&reachable, static_cast<int>(count));
        result = mca_bml.bml_add_procs(count, procs, &reachable);
        OBJ_DESTRUCT(&reachable);  // NOLINT
    }
    // If bml has no use for the BTL, it polls that only now and then.
    opal_progress_register(mca::progress);
    return result == OMPI_SUCCESS ? mca_bml.bml_register_error(on_error) : result;
}

/// The last moment at which waiting is safe: the launcher is gone before stop_module().
int del_procs(ompi_proc_t** procs, std::size_t count) noexcept {
    matcher->flush();
    return mca_bml.bml_del_procs(count, procs);
}

}  // namespace

void progress_all() noexcept {
    opal_progress();
    mca::runtime->transport.tick_now();
}

bool progress_in_loop() noexcept {
    Transport& transport = mca::runtime->transport;
    if (is_turn<16>() || mca::runtime->others_need_polling() || opal_progress_yield_when_idle) {
        opal_progress();
        return true;
    }
    return transport.progress() > 0;
}

mca_pml_base_module_t& start_module() {
    mca::runtime->add_user();
    matcher = new matching::Matcher(mca::runtime->transport, ompi_proc_world_size(),
                                    opal_uses_threads, blocked_on);
    mca::runtime->can_outlive = [](const Peer& peer) {
        return matcher == nullptr || matcher->can_outlive(peer);
    };
    mca::runtime->may_use_tcp = mca::listen_to_sockets();
    take_over_waits();
    start_packing_on_devices();
    mca::runtime->publish();  // the address now says which PML runs
    Buffer::start();
    if (cuda_reg::Gpu* gpu = mca::runtime->registry.gpu()) {
        // Each MPI Session has a thread level of its own, so only that of MPI_Init says anything.
        gpu->expect_other_threads(
            mca::runtime->transport.services().settings.cuda_capturing_threads &&
            (ompi_mpi_state == OMPI_MPI_STATE_NOT_INITIALIZED ||
             ompi_mpi_thread_provided != MPI_THREAD_SINGLE));
        if (cuda_reg::GpuContext* context = gpu->current()) {
            mca::device_copies::meet(*context, false);
        }
    }
    module = {};
    module.pml_add_procs = add_procs;
    module.pml_del_procs = del_procs;
    module.pml_enable = [](bool) -> int { return OMPI_SUCCESS; };
    module.pml_add_comm = add_comm;
    module.pml_del_comm = del_comm;
    module.pml_start = Request::start_all;
    module.pml_dump = [](ompi_communicator_t*, int) -> int { return OMPI_SUCCESS; };
    module.pml_max_contextid = matching::Contexts::max_index;
    module.pml_max_tag = INT_MAX;
    module.pml_flags =
        ompi::sessions_flag | (mca::some_btl_needs_world() ? MCA_PML_BASE_FLAG_REQUIRE_WORLD : 0);
    ompi::offer_revocation<revoke>(module);
    prepare_sends(module);
    prepare_receives(module);
    timing::start(module);
    return module;
}

void stop_module() {
    opal_progress_unregister(mca::progress);
    if (matcher != nullptr) {
        timing::stop();
        patches::restore_request_functions();
        stop_packing_on_devices();
        delete std::exchange(matcher, nullptr);
        mca::runtime->remove_user();
    }
    Request::free_spares();
}

}  // namespace vrdma::pml
