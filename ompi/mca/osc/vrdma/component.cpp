// The component for windows. It lies in the BTL's library.
#include "openmpi/component.hpp"

#include <mutex>

#include "ompi/mca/osc/vrdma/module.hpp"
#include "ompi/mca/pml/vrdma/payload.hpp"
#include "openmpi/layout.hpp"
#include "openmpi/other_btls.hpp"
#include "runtime/runtime.hpp"

extern "C" __attribute__((visibility("default"))) ompi_osc_base_component_t mca_osc_vrdma_component;

namespace vrdma::osc {
namespace {

constexpr int above_all_others = 110;

int init(bool /*progress_threads*/, bool /*mpi_threads*/) noexcept {
    const std::array classes{mca::Class{ompi_win_t_class, sizeof(ompi_win_t)},
                             mca::Class{ompi_communicator_t_class, sizeof(ompi_communicator_t)},
                             mca::Class{ompi_request_t_class, sizeof(ompi_request_t)}};
    return mca::is_wanted() && mca::layout_suits("osc/vrdma", classes) ? OMPI_SUCCESS
                                                                       : OMPI_ERR_NOT_AVAILABLE;
}

bool is_of_this_job(ompi_group_t* group) {
    for (int rank = 0; rank < group->grp_proc_count; ++rank) {
        if (ompi_group_get_proc_name(group, rank).jobid != OPAL_PROC_MY_NAME.jobid) {
            return false;
        }
    }
    return true;
}

/// All ranks must answer alike, with no message. Under ob1, a peer may be one that only another BTL
/// reaches, or belong to a job that has not named vrdma.
int query(ompi_win_t* /*win*/, void** /*base*/, std::size_t /*size*/, ompi::Unit /*unit*/,
          ompi_communicator_t* comm, opal_info_t* /*info*/, int flavor) noexcept {
    const bool reaches_all =
        mca::runtime != nullptr &&
        (mca::pml_is_open("vrdma") || (mca::pml_is_open("ob1") && !mca::other_btls_are_named() &&
                                       is_of_this_job(comm->c_local_group)));
    if (!reaches_all || flavor == MPI_WIN_FLAVOR_SHARED) {
        return -1;
    }
    // Open MPI maps such a window into every rank, and nothing beats loads and stores.
    const bool can_be_mapped =
        flavor == MPI_WIN_FLAVOR_ALLOCATE && !ompi_group_have_remote_peers(comm->c_local_group);
    return can_be_mapped ? 0 : above_all_others;
}

void start_engine() {
    static std::mutex mutex;
    const std::scoped_lock guard(mutex);
    if (engine == nullptr) {
        mca::runtime->add_user();
        if (!mca::pml_is_open("vrdma")) {
            pml::Buffer::decide_on_care();
        }
        engine = new windows::Engine(mca::runtime->transport);
        mca::runtime->window_handles_loss = Module::handles_loss_of;
    }
}

int select(ompi_win_t* win, void** base, std::size_t size, ompi::Unit unit,
           ompi_communicator_t* comm, opal_info_t* /*info*/, int flavor, int* model) noexcept {
    start_engine();
    ompi_communicator_t* own = nullptr;
    if (const int error = ompi_comm_dup(comm, &own); error != OMPI_SUCCESS) {
        return error;
    }
    auto module = std::make_unique<Module>(*win, own);
    const int error = module->open(base, size, unit, flavor);
    if (error == OMPI_SUCCESS) {
        *model = MPI_WIN_UNIFIED;
        win->w_osc_module = module.release();
    }
    return error;
}

int finalize() noexcept {
    if (engine != nullptr) {
        mca::runtime->window_handles_loss = nullptr;
        Module::forget_all();
        delete std::exchange(engine, nullptr);
        mca::runtime->remove_user();
    }
    return OMPI_SUCCESS;
}

ompi_osc_base_component_t describe() noexcept {
    ompi_osc_base_component_t component{};
    component.osc_version = mca::describe("ompi", "osc", ompi::osc_major_version, 0);
    component.osc_version.mca_register_component_params = []() -> int {
        return mca::check_layout() ? OPAL_ERR_NOT_AVAILABLE : OPAL_SUCCESS;
    };
    component.osc_init = init;
    component.osc_query = query;
    component.osc_select = select;
    component.osc_finalize = finalize;
    return component;
}

}  // namespace
}  // namespace vrdma::osc

ompi_osc_base_component_t mca_osc_vrdma_component = vrdma::osc::describe();
