#include "core/processor.hpp"

#include <cstdint>

#include "core/memory_checker.hpp"

namespace vrdma {

Processor Processor::of(bool is_amd) noexcept {
#ifdef __x86_64__
    __builtin_cpu_init();
    // A memory checker sees only those copies that are calls.
    const bool can_loop = __builtin_cpu_supports("avx2") && !MemoryChecker::get().is_present();
#else
    const bool can_loop = false;
#endif
    return {.has_own_copy_loop = is_amd && can_loop,
            .has_chiplets = is_amd,
            .fetches_past_messages = is_amd,
            .polls_with_pauses = is_amd,
            .longest_copied_twice = is_amd ? SIZE_MAX : std::size_t{256} << 10U};
}

#ifdef __x86_64__
Processor processor = Processor::of((__builtin_cpu_init(), __builtin_cpu_is("amd")));
#else
Processor processor = Processor::of(false);
#endif

}  // namespace vrdma
