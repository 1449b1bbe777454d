#include "core/processor.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <array>

#include "core/memory_checker.hpp"

namespace vrdma {

namespace {

Processor::Make make_of_this_machine() noexcept {
#ifdef __x86_64__
    __builtin_cpu_init();
    if (__builtin_cpu_is("amd")) {
        constexpr unsigned zen_5 = 0x1a;
        std::array<unsigned, 4> id{};
        __get_cpuid(1, id.data(), &id[1], &id[2], &id[3]);
        const unsigned family = (id[0] >> 8U & 0xfU) + (id[0] >> 20U & 0xffU);
        return family >= zen_5 ? Processor::Make::amd_from_zen_5 : Processor::Make::amd;
    }
#endif
    return Processor::Make::other;
}

}  // namespace

Processor Processor::of(Make make) noexcept {
    const bool is_amd = make != Make::other;
    const bool is_zen_5 = make == Make::amd_from_zen_5;

#ifdef __x86_64__
    __builtin_cpu_init();
    // A memory checker sees only those copies that are calls.
    const bool can_loop = __builtin_cpu_supports("avx2") && !MemoryChecker::get().is_present();
#else
    const bool can_loop = false;
#endif
    return {.has_own_copy_loop = is_amd && can_loop,
            .has_fast_string_copy = is_zen_5,
            .has_chiplets = is_amd,
            .fetches_past_messages = is_amd,
            .polls_with_pauses = is_amd,
            .longest_fetched = is_zen_5 ? 1408U : 576U,
            .longest_fetched_from_afar = is_zen_5 ? SIZE_MAX : 8256,
            .shortest_piece = is_zen_5 ? SIZE_MAX : 4096,
            .longest_copied_twice = is_amd ? SIZE_MAX : std::size_t{256} << 10U,
            .longest_accessed_from_afar = std::size_t{is_zen_5 ? 64U : 32U} << 10U};
}

Processor processor = Processor::of(make_of_this_machine());

}  // namespace vrdma
