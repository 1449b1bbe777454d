// The component for collectives. It stands above Open MPI's own, and runs all that it may itself.
// It passes the others down, with copies on the host where a reduction has device buffers. It lies
// in the BTL's library.
#include "openmpi/component.hpp"

#include "ompi/mca/coll/vrdma/calls.hpp"
#include "ompi/mca/coll/vrdma/staging/calls.hpp"
#include "ompi/mca/coll/vrdma/survey.hpp"
#include "ompi/mca/pml/vrdma/module.hpp"
#include "openmpi/layout.hpp"
#include "openmpi/other_btls.hpp"
#include "patches/arithmetic.hpp"
#include "patches/creations.hpp"
#include "runtime/runtime.hpp"

// NOLINTBEGIN(readability-redundant-declaration): it is not, except in a unity build
extern "C" __attribute__((visibility("default")))
mca_coll_base_component_t mca_coll_vrdma_component;
// NOLINTEND(readability-redundant-declaration)

namespace vrdma::coll {
namespace {

using Base = mca_coll_base_module_t;

constexpr std::size_t table_in_use = offsetof(Table, coll_reduce_local_module) + sizeof(void*);

/// The three forms of the collective that `call` describes. Each turns to `otherwise` on a
/// communicator that has ranks of several jobs.
template <auto call>
struct Forms;

template <typename... Arguments, Request& (*call)(Module&, Arguments...)>
struct Forms<call> {
    static Request* describe(Base* base, Arguments... arguments) {
        auto& module = *static_cast<Module*>(base);
        if (!module.is_surveyed) [[unlikely]] {
            survey(module);
        }
        return module.topology != nullptr ? &call(module, arguments...) : nullptr;
    }

    template <auto otherwise>
    static int block(Arguments... arguments, ompi_communicator_t* comm, Base* base) noexcept {
        auto& module = *static_cast<Module*>(base);
        return module.topology != nullptr ? call(module, arguments...).run()
                                          : survey_and_block<otherwise>(arguments..., comm, base);
    }
    template <auto otherwise>
    [[gnu::noinline]] static int survey_and_block(Arguments... arguments, ompi_communicator_t* comm,
                                                  Base* base) noexcept {
        Request* request = describe(base, arguments...);
        return request != nullptr ? request->run() : otherwise(arguments..., comm, base);
    }
    template <auto otherwise>
    static int start(Arguments... arguments, ompi_communicator_t* comm, ompi_request_t** handle,
                     Base* base) noexcept {
        Request* request = describe(base, arguments...);
        return request != nullptr ? request->start(handle)
                                  : otherwise(arguments..., comm, handle, base);
    }
    template <auto otherwise>
    static int persist(Arguments... arguments, ompi_communicator_t* comm, ompi_info_t* info,
                       ompi_request_t** handle, Base* base) noexcept {
        Request* request = describe(base, arguments...);
        return request != nullptr ? request->persist(handle)
                                  : otherwise(arguments..., comm, info, handle, base);
    }
};

/// Calls that function of the component below. The last argument, our module, is replaced by that
/// component's.
template <auto function, auto owner, typename... Arguments>
int pass_down(Arguments... arguments) {
    std::tuple all(arguments...);
    Base*& module = std::get<sizeof...(Arguments) - 1>(all);
    const Table& below = static_cast<Module*>(module)->below;
    module = below.*owner;
    return std::apply(below.*function, all);
}

/// Before 6.0, Open MPI itself copies a module's functions into the communicator's table.
template <auto function, auto owner>
void install(Module& module, auto ours) {
    if constexpr (ompi::modules_install_themselves) {
        module.comm->c_coll->*function = ours;
        module.comm->c_coll->*owner = &module;
    }
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are parts of names, and templates

#define VRDMA_BELOW(name) &Table::coll_##name, &Table::coll_##name##_module

/// Takes a function that the component below has. If `is_ours`, that `form` of ours comes first.
#define VRDMA_TAKE(name, form, ...)                                     \
    if (module.below.coll_##name != nullptr) {                          \
        constexpr decltype(module.coll_##name) otherwise = __VA_ARGS__; \
        module.coll_##name = is_ours ? form<otherwise> : otherwise;     \
        install<VRDMA_BELOW(name)>(module, module.coll_##name);         \
    }

#define VRDMA_TAKE_TRANSFER(name)                                                   \
    VRDMA_TAKE(name, Forms<calls::name>::block, pass_down<VRDMA_BELOW(name)>)       \
    VRDMA_TAKE(i##name, Forms<calls::name>::start, pass_down<VRDMA_BELOW(i##name)>) \
    VRDMA_TAKE(name##_init, Forms<calls::name>::persist, pass_down<VRDMA_BELOW(name##_init)>)

#define VRDMA_TAKE_REDUCTION(name)                                                           \
    VRDMA_TAKE(name, Forms<calls::name>::block,                                              \
               staging::block<staging::Kind::name, VRDMA_BELOW(name)>)                       \
    VRDMA_TAKE(                                                                              \
        i##name, Forms<calls::name>::start,                                                  \
        staging::start<staging::Kind::name, VRDMA_BELOW(i##name), VRDMA_BELOW(name##_init)>) \
    VRDMA_TAKE(name##_init, Forms<calls::name>::persist,                                     \
               staging::persist<staging::Kind::name, VRDMA_BELOW(name##_init)>)

// NOLINTEND(bugprone-macro-parentheses)

/// Open MPI makes a communicator by reductions of a few integers, which must not be taken for the
/// program's.
template <auto usual>
int start_allreduce(const void* in, void* out, calls::Count count, calls::Type type, ompi_op_t* op,
                    ompi_communicator_t* comm, ompi_request_t** handle, Base* base) noexcept {
    const auto creation = type == MPI_INT && count == 1 && (op == MPI_MAX || op == MPI_MIN)
                              ? patches::creation_of(__builtin_return_address(0), out, *comm)
                              : std::nullopt;
    Request* request =
        creation ? Forms<calls::allreduce>::describe(base, in, out, count, type, op) : nullptr;
    return request != nullptr ? request->start(handle, creation)
                              : usual(in, out, count, type, op, comm, handle, base);
}

void take_creations(Module& module) {
    constexpr decltype(module.coll_iallreduce) below =
        staging::start<staging::Kind::allreduce, VRDMA_BELOW(iallreduce),
                       VRDMA_BELOW(allreduce_init)>;
    module.coll_iallreduce = start_allreduce<Forms<calls::allreduce>::start<below>>;
    install<VRDMA_BELOW(iallreduce)>(module, module.coll_iallreduce);
    patches::number_duplicates(*module.comm, module.duplicates);
}

void take_reductions(Module& module, bool is_ours) {
    VRDMA_TAKE_REDUCTION(allreduce)
    VRDMA_TAKE_REDUCTION(reduce)
    VRDMA_TAKE_REDUCTION(reduce_scatter)
    VRDMA_TAKE_REDUCTION(reduce_scatter_block)

    VRDMA_TAKE_REDUCTION(scan)
    VRDMA_TAKE_REDUCTION(exscan)
    if (may_be_on_device && module.below.coll_reduce_local != nullptr) {
        module.coll_reduce_local = staging::reduce_local;
        install<VRDMA_BELOW(reduce_local)>(module, module.coll_reduce_local);
    }
}

void take_transfers(Module& module) {
    constexpr bool is_ours = true;
    VRDMA_TAKE_TRANSFER(barrier)
    VRDMA_TAKE_TRANSFER(bcast)
    VRDMA_TAKE_TRANSFER(allgather)
    VRDMA_TAKE_TRANSFER(allgatherv)
    VRDMA_TAKE_TRANSFER(alltoall)
    VRDMA_TAKE_TRANSFER(alltoallv)
    VRDMA_TAKE_TRANSFER(alltoallw)
}

void take_rooted_transfers(Module& module) {
    constexpr bool is_ours = true;
    VRDMA_TAKE_TRANSFER(gather)
    VRDMA_TAKE_TRANSFER(gatherv)
    VRDMA_TAKE_TRANSFER(scatter)
    VRDMA_TAKE_TRANSFER(scatterv)
}

void take_neighbourhoods(Module& module) {
    constexpr bool is_ours = true;
    VRDMA_TAKE_TRANSFER(neighbor_allgather)
    VRDMA_TAKE_TRANSFER(neighbor_allgatherv)
    VRDMA_TAKE_TRANSFER(neighbor_alltoall)
    VRDMA_TAKE_TRANSFER(neighbor_alltoallv)
    VRDMA_TAKE_TRANSFER(neighbor_alltoallw)
}

int enable(Base* base, ompi_communicator_t* comm) noexcept {
    auto& module = *static_cast<Module*>(base);
    std::memcpy(&module.below, comm->c_coll, table_in_use);
    module.comm = comm;
    patches::mend_arithmetic();
    const bool may_be_ours = pml::matcher != nullptr &&
                             mca::runtime->transport.services().settings.collectives &&
                             !OMPI_COMM_IS_INTER(comm);  // NOLINT
    // A single rank has nothing to send, unless it is its own neighbour.
    const bool is_ours = may_be_ours && ompi_comm_size(comm) > 1;
    if (may_be_ours) {
        take_neighbourhoods(module);
    }
    take_reductions(module, is_ours);
    if (is_ours) {
        take_transfers(module);
        take_rooted_transfers(module);
        take_creations(module);
    }
    return OMPI_SUCCESS;
}

/// Puts the functions of the modules below back into the table, because each of those modules looks
/// for its own there as it is disabled.
int disable(Base* base, ompi_communicator_t* comm) noexcept {
    std::memcpy(comm->c_coll, &static_cast<Module*>(base)->below, table_in_use);
    return OMPI_SUCCESS;
}

/// Before 6.0, Open MPI disables only the modules that the table names, once for each entry. One
/// that we hide altogether, as we do coll/han, would never let go of what it holds.
int disable_hidden(Base* base, ompi_communicator_t* comm) noexcept {
    struct Entry {
        void* function;
        Base* module;
    };
    using Entries = std::array<Entry, table_in_use / sizeof(Entry)>;
    base->coll_module_disable = nullptr;  // once is enough
    Entries below{};
    Entries shown{};
    std::memcpy(below.data(), &static_cast<Module*>(base)->below, sizeof below);
    std::memcpy(shown.data(), comm->c_coll, sizeof shown);
    for (auto* entry = below.begin(); entry != below.end(); ++entry) {
        Base* const module = entry->module;
        if (module != nullptr && module->coll_module_disable != nullptr &&
            std::ranges::find(below, module, &Entry::module) == entry &&
            std::ranges::find(shown, module, &Entry::module) == shown.end()) {
            module->coll_module_disable(module, comm);
        }
    }
    return OMPI_SUCCESS;
}

/// Each rank of a job must answer alike, whether or not its node has a GPU.
int init_query(bool /*progress_threads*/, bool /*mpi_threads*/) noexcept {
    const std::array classes{mca::Class{mca_coll_base_module_t_class, sizeof(Base), module_leeway},
                             mca::Class{ompi_communicator_t_class, sizeof(ompi_communicator_t)},
                             mca::Class{ompi_request_t_class, sizeof(ompi_request_t)}};
    may_be_on_device = ompi::has_accelerator();
    return mca::is_wanted() && mca::layout_suits("coll/vrdma", classes) ? OMPI_SUCCESS
                                                                        : OMPI_ERR_NOT_AVAILABLE;
}

mca_coll_base_component_t describe() noexcept {
    mca_coll_base_component_t component{};
    component.collm_version =
        mca::describe("ompi", "coll", ompi::coll_major_version, ompi::coll_minor_version);
    component.collm_version.mca_register_component_params = []() -> int {
        return mca::check_layout() ? OPAL_ERR_NOT_AVAILABLE : OPAL_SUCCESS;
    };
    component.collm_version.mca_close_component = []() -> int {
        staging::Request::stop_progress();
        Request::free_spares();
        patches::stop_numbering_duplicates();
        return OPAL_SUCCESS;
    };
    component.collm_init_query = init_query;
    component.collm_comm_query = [](ompi_communicator_t*, int* priority) -> Base* {
        *priority = 100;  // the highest that a component can have
        auto* module = ompi::make_object<Module>(mca_coll_base_module_t_class);
        module->coll_module_enable = enable;
        module->coll_module_disable = ompi::modules_install_themselves ? disable : disable_hidden;
        return module;
    };
    return component;
}

}  // namespace
}  // namespace vrdma::coll

mca_coll_base_component_t mca_coll_vrdma_component = vrdma::coll::describe();
