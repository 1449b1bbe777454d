// The module's synchronisation, its regions, and its end.
#include <memory_resource>
#include <numeric>

#include "ompi/mca/osc/vrdma/module.hpp"
#include "ompi/mca/pml/vrdma/module.hpp"

namespace vrdma::osc {
namespace {

/// A program may loop on any of these calls, and its peers' accesses must go on meanwhile.
windows::Window& window_of(const ompi_win_t* win) {
    pml::progress_now_and_then();
    return *Module::of(win).window;
}

bool is_unchecked(int assertions) {
    return (assertions & MPI_MODE_NOCHECK) != 0;
}

/// MPI_Win_start or MPI_Win_post.
template <windows::Error (windows::Engine::*call)(windows::Window&, std::span<const int>,
                                                  bool) noexcept>
int open_for_group(ompi_group_t* group, int assertions, ompi_win_t* win) noexcept {
    std::array<std::byte, 256> on_stack;  // NOLINT: it is written before it is read
    std::pmr::monotonic_buffer_resource memory(on_stack.data(), on_stack.size());
    std::pmr::vector<int> members(group->grp_proc_count, &memory);
    std::iota(members.begin(), members.end(), 0);
    std::pmr::vector<int> ranks(members.size(), &memory);
    ompi_group_translate_ranks(group, group->grp_proc_count, members.data(), win->w_group,
                               ranks.data());
    if (std::ranges::count(ranks, MPI_UNDEFINED) > 0) {
        return MPI_ERR_GROUP;
    }
    return code_of((engine->*call)(window_of(win), ranks, is_unchecked(assertions)));
}

int fence(int assertions, ompi_win_t* win) noexcept {
    const Module& module = Module::of(win);
    return code_of(engine->fence(*module.window, (assertions & MPI_MODE_NOSUCCEED) == 0, false,
                                 [&module] { return module.barrier(); }));
}

int test(ompi_win_t* win, int* flag) noexcept {
    opal_progress();
    bool has_ended = false;
    const windows::Error error = engine->wait(window_of(win), &has_ended);
    *flag = has_ended ? 1 : 0;
    return code_of(error);
}

int lock(int kind, int rank, int assertions, ompi_win_t* win) noexcept {
    return code_of(engine->lock(
        *Module::of(win).window, rank,
        kind == MPI_LOCK_SHARED ? windows::LockKind::shared : windows::LockKind::exclusive,
        is_unchecked(assertions)));
}

/// This makes progress as window_of() does, but at a time when it has no arguments to keep.
[[gnu::always_inline]] inline int after_progress(windows::Error error) {
    pml::progress_now_and_then();
    return code_of(error);
}

int unlock(int rank, ompi_win_t* win) noexcept {
    return after_progress(engine->unlock(*Module::of(win).window, rank));
}

/// A rank that polls its own window calls this or a flush between looks, so it must make progress
/// for its peers.
int sync(ompi_win_t* /*win*/) noexcept {
    opal_progress();
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return OMPI_SUCCESS;
}

template <bool remote>
int flush(int rank, ompi_win_t* win) noexcept {
    return after_progress(engine->flush(*Module::of(win).window, rank, remote));
}

template <bool remote>
int flush_all(ompi_win_t* win) noexcept {
    return after_progress(engine->flush(*Module::of(win).window, std::nullopt, remote));
}

int attach(ompi_win_t* win, void* base, std::size_t size) noexcept {
    if (!window_of(win).is_dynamic) {
        return MPI_ERR_RMA_FLAVOR;
    }
    const std::optional<Payload> memory = describe_memory(base, size);
    return memory ? code_of(engine->attach(window_of(win), *memory)) : MPI_ERR_RMA_ATTACH;
}

int detach(ompi_win_t* win, const void* base) noexcept {
    return window_of(win).is_dynamic ? code_of(engine->detach(window_of(win), base))
                                     : MPI_ERR_RMA_FLAVOR;
}

int shared_query(ompi_win_t* win, int rank, std::size_t* size, ompi::Unit* unit,
                 void* base) noexcept {
    if (!window_of(win).is_mapped) {
        return ompi::window_is_not_shared;
    }
    const auto parts = Module::of(win).parts();
    if (rank == MPI_PROC_NULL) {  // which stands for the first rank that has memory
        const auto found =
            std::ranges::find_if(parts, [](const auto& part) { return part.size > 0; });
        rank = found != parts.end() ? static_cast<int>(found - parts.begin()) : 0;
    }
    *size = parts[rank].size;
    *unit = static_cast<ompi::Unit>(parts[rank].unit);
    *static_cast<void**>(base) = Module::of(win).base_of(rank);
    return OMPI_SUCCESS;
}

/// Open MPI forgets the window whatever this returns, so a lost peer is reported only by earlier
/// calls.
int free_window(ompi_win_t* win) noexcept {
    const std::unique_ptr<Module> module(&Module::of(win));
    engine->fence(*module->window, false, true, [&module] { return module->barrier(); });
    return OMPI_SUCCESS;
}

}  // namespace

void prepare_epochs(ompi_osc_base_module_t& module) {
    module.osc_fence = fence;
    module.osc_start = open_for_group<&windows::Engine::start_group>;
    module.osc_post = open_for_group<&windows::Engine::post>;
    module.osc_complete = [](ompi_win_t* win) { return code_of(engine->complete(window_of(win))); };
    module.osc_wait = [](ompi_win_t* win) { return code_of(engine->wait(window_of(win))); };
    module.osc_test = test;
    module.osc_lock = lock;
    module.osc_unlock = unlock;
    module.osc_lock_all = [](int assertions, ompi_win_t* win) {
        return code_of(engine->lock_all(window_of(win), is_unchecked(assertions)));
    };
    module.osc_unlock_all = [](ompi_win_t* win) {
        return code_of(engine->unlock_all(window_of(win)));
    };
    module.osc_sync = sync;
    module.osc_flush = flush<true>;
    module.osc_flush_local = flush<false>;
    module.osc_flush_all = flush_all<true>;
    module.osc_flush_local_all = flush_all<false>;
    module.osc_win_attach = attach;
    module.osc_win_detach = detach;
    module.osc_win_shared_query = shared_query;
    module.osc_free = free_window;
}

}  // namespace vrdma::osc
