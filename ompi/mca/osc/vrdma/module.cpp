// A window's life, and what the engine asks of MPI.
#include "ompi/mca/osc/vrdma/module.hpp"

#include <set>

#include "ompi/mca/coll/vrdma/device_reductions.hpp"
#include "ompi/mca/osc/vrdma/reductions.hpp"
#include "ompi/mca/pml/vrdma/module.hpp"
#include "ompi/mca/pml/vrdma/payload.hpp"
#include "openmpi/modex.hpp"
#include "runtime/runtime.hpp"

namespace vrdma::osc {

windows::Engine* engine = nullptr;

namespace {

/// Under the transport's lock. It is never destroyed, as a program may exit with windows.
std::set<const Module*>& all_modules() {
    static auto* const modules = new std::set<const Module*>;
    return *modules;
}

}  // namespace

std::optional<Payload> describe_memory(void* base, std::size_t size) noexcept {
    return pml::payload_of({base, size, &ompi_mpi_byte.dt});
}

Module::Module(ompi_win_t& its_win, ompi_communicator_t* its_comm)
    : ompi_osc_base_module_t{}, win(its_win), comm(its_comm) {
    prepare_accesses(*this);
    prepare_epochs(*this);
    const std::scoped_lock guard(mca::runtime->transport.lock());
    all_modules().insert(this);
}

Module::~Module() {
    if (window != nullptr) {
        engine->close(*window);
    }
    {
        const std::scoped_lock guard(mca::runtime->transport.lock());
        all_modules().erase(this);
    }
    ompi_comm_free(&comm);
    std::free(allocated_);
}

bool Module::handles_loss_of(const Peer& peer) {
    const std::scoped_lock guard(mca::runtime->transport.lock());
    return std::ranges::any_of(all_modules(), [&](const Module* module) {
        ompi_group_t* group = module->win.w_group;
        bool is_member = false;
        for (int rank = 0; rank < group->grp_proc_count && !is_member; ++rank) {
            is_member = mca::id_of(ompi_group_get_proc_name(group, rank)) == peer.id;
        }
        return is_member && module->win.error_handler != &ompi_mpi_errors_are_fatal.eh;
    });
}

void Module::forget_all() {
    const std::scoped_lock guard(mca::runtime->transport.lock());
    all_modules().clear();
}

int Module::open(void** base, std::size_t size, ompi::Unit unit, int flavor) noexcept {
    const mca_coll_base_comm_coll_t& collectives = *comm->c_coll;
    // Rank 0 chooses the window's id. The counter makes it unique in that process, and its random
    // start makes it unique among processes.
    static std::atomic<std::uint64_t> next_id = make_secret();
    std::uint64_t id = next_id++;
    int error = collectives.coll_bcast(&id, sizeof id, &ompi_mpi_byte.dt, 0, comm,
                                       collectives.coll_bcast_module);
    if (error != OMPI_SUCCESS) {
        return error;
    }
    window = &engine->open(*this, id, ompi_comm_rank(comm), flavor == MPI_WIN_FLAVOR_DYNAMIC, unit);
    ompi_comm_set_name(comm, name().c_str());
    if (flavor == MPI_WIN_FLAVOR_ALLOCATE) {
        constexpr std::size_t alignment = 4096;
        error = posix_memalign(&allocated_, alignment, size) == 0 ? MPI_SUCCESS : MPI_ERR_NO_MEM;
        *base = size > 0 ? allocated_ : nullptr;
    }
    if (error == MPI_SUCCESS && size > 0) {
        const std::optional<Payload> memory = describe_memory(*base, size);
        error = memory ? code_of(engine->attach(*window, *memory)) : MPI_ERR_BASE;
    }
    const int result =
        collectives.coll_allreduce(MPI_IN_PLACE, &error, 1, &ompi_mpi_int.dt, MPI_MAX,  // NOLINT
                                   comm, collectives.coll_allreduce_module);
    return result != OMPI_SUCCESS ? result : error;
}

bool Module::barrier() const noexcept {
    return comm->c_coll->coll_barrier(comm, comm->c_coll->coll_barrier_module) == OMPI_SUCCESS;
}

Peer* Module::find_peer(int rank) noexcept {
    return mca::find_peer(ompi_group_peer_lookup(win.w_group, rank)->super.proc_name);
}

void Module::make_progress() noexcept {
    // Most waits end within a few looks at the transport, which is all that they depend on.
    for (int looks = opal_progress_yield_when_idle ? 0 : 16; looks > 0; --looks) {
        if (mca::progress() > 0) {
            pml::progress_now_and_then();
            return;
        }
    }
    opal_progress();
}

bool Module::reduce(std::uint8_t effect, std::uint16_t type, Bytes in, std::byte* in_out) noexcept {
    return reduce_packed(effect, type, in, in_out);
}

std::optional<cuda_reg::Reduction> Module::device_reduction(std::uint8_t effect,
                                                            std::uint16_t type) noexcept {
    const auto [op, element] = reduction_of(effect, type);
    return op != nullptr ? coll::device_reduction(op, *element) : std::nullopt;
}

std::string Module::name() const {
    const std::string given = static_cast<const char*>(win.w_name);
    return !given.empty() ? given : "window " + std::to_string(ompi::index_of(*comm));
}

}  // namespace vrdma::osc
