// Accesses to a mapped window that end within their call: those between host buffers without gaps.
// Each function takes the arguments of MPI's call of that name. If it returns false it has changed
// nothing, and the access, with any error that it has, is left to an Operation.
#pragma once

#include "ompi/mca/osc/vrdma/module.hpp"
#include "ompi/mca/osc/vrdma/reductions.hpp"
#include "ompi/mca/pml/vrdma/module.hpp"
#include "ompi/mca/pml/vrdma/payload.hpp"

namespace vrdma::osc {

using pml::Buffer;
using Type = ompi_datatype_t*;

[[gnu::always_inline]] inline Buffer buffer_of(const void* base, ompi::Count count, Type type) {
    return {base, static_cast<std::size_t>(count), type};
}

namespace at_once {

[[gnu::always_inline]] inline bool is_mapped(const ompi_win_t* win) {
    return Module::of(win).window->is_mapped;
}

/// Has `apply(bytes)` access the first `size` bytes of the target's elements of that type.
template <bool is_atomic, typename Apply>
[[gnu::always_inline]] inline bool access(ompi_win_t* win, int rank, std::ptrdiff_t displacement,
                                          Type type, std::size_t size, Apply apply) {
    return size > 0 && (type->super.flags & OPAL_DATATYPE_FLAG_NO_GAPS) != 0 &&
           engine->apply_at_once<is_atomic>(*Module::of(win).window, rank, displacement,
                                            type->super.true_lb, size, apply);
}

/// Programs poll with the atomic calls that fetch, and some with no flush.
[[gnu::always_inline]] inline bool after_poll(bool has_ended) {
    if (has_ended) [[likely]] {
        pml::progress_now_and_then();
    }
    return has_ended;
}

[[gnu::always_inline]] inline bool put(const void* origin, ompi::Count origin_count,
                                       Type origin_type, int rank, std::ptrdiff_t displacement,
                                       ompi::Count count, Type type, ompi_win_t* win) {
    if (!is_mapped(win) || !buffer_of(origin, origin_count, origin_type).is_known_plain())
        [[unlikely]] {
        return false;
    }
    const Bytes data = buffer_of(origin, origin_count, origin_type).bytes();
    return data.size() <= buffer_of(nullptr, count, type).size() &&
           access<false>(
               win, rank, displacement, type,
               data.size(), [data](std::byte * bytes) __attribute__((always_inline)) {
                   windows::copy_in_window(bytes, data);
               });
}

[[gnu::always_inline]] inline bool get(void* result, ompi::Count result_count, Type result_type,
                                       int rank, std::ptrdiff_t displacement, ompi::Count count,
                                       Type type, ompi_win_t* win) {
    if (!is_mapped(win) || !buffer_of(result, result_count, result_type).is_known_plain())
        [[unlikely]] {
        return false;
    }
    const std::span<std::byte> room = buffer_of(result, result_count, result_type).bytes();
    const std::size_t size = buffer_of(nullptr, count, type).size();
    return size <= room.size() &&
           access<false>(
               win, rank, displacement, type, size,
               [ room, size ](const std::byte* bytes) __attribute__((always_inline)) {
                   windows::copy_in_window(room.data(), {bytes, size});
               });
}

/// An accumulate whose buffers all have so many elements of one predefined type.
template <bool fetches>
[[gnu::always_inline]] inline bool combine(const void* origin, void* result, ompi::Count count,
                                           Type type, int rank, std::ptrdiff_t displacement,
                                           ompi_op_t* op, ompi_win_t* win) {
    if (!is_mapped(win) || ompi_datatype_is_predefined(type) == 0 ||
        (op != MPI_NO_OP && !buffer_of(origin, count, type).is_known_plain()) ||
        (fetches && !buffer_of(result, count, type).is_known_plain())) [[unlikely]] {
        return false;
    }
    const std::size_t size = buffer_of(nullptr, count, type).size();
    const bool reduces = op == MPI_SUM || ompi::place_of(op) < ompi::predefined_reductions.size();
    if (reduces ? !ompi::can_reduce(op, *type) : op != MPI_REPLACE && op != MPI_NO_OP)
        [[unlikely]] {
        return false;
    }
    return access<true>(
        win, rank, displacement, type, size, [=](std::byte * bytes) __attribute__((always_inline)) {
            const auto* data = static_cast<const std::byte*>(origin);
            if constexpr (fetches) {
                windows::copy_in_window(static_cast<std::byte*>(result), {bytes, size});
            }
            if (reduces) [[likely]] {
                reduce(op, type, count, data, bytes);
            } else if (op == MPI_REPLACE) {
                windows::copy_in_window(bytes, {data, size});
            }
        });
}

[[gnu::always_inline]] inline bool accumulate(const void* origin, ompi::Count origin_count,
                                              Type origin_type, int rank,
                                              std::ptrdiff_t displacement, ompi::Count count,
                                              Type type, ompi_op_t* op, ompi_win_t* win) {
    return origin_type == type && origin_count == count &&
           combine<false>(origin, nullptr, count, type, rank, displacement, op, win);
}

[[gnu::always_inline]] inline bool get_accumulate(const void* origin, ompi::Count origin_count,
                                                  Type origin_type, void* result,
                                                  ompi::Count result_count, Type result_type,
                                                  int rank, std::ptrdiff_t displacement,
                                                  ompi::Count count, Type type, ompi_op_t* op,
                                                  ompi_win_t* win) {
    return (op == MPI_NO_OP || (origin_type == type && origin_count == count)) &&
           result_type == type && result_count == count &&
           after_poll(combine<true>(origin, result, count, type, rank, displacement, op, win));
}

[[gnu::always_inline]] inline bool compare_and_swap(const void* value, const void* expected,
                                                    void* result, Type type, int rank,
                                                    std::ptrdiff_t displacement, ompi_win_t* win) {
    const auto is_plain = [type](const void* base) {
        return buffer_of(base, 1, type).is_known_plain();
    };
    // The operands are copied first, as programs fetch the old value into one of them.
    std::array<std::byte, 16> its_value{};
    std::array<std::byte, 16> its_expected{};
    const std::size_t size = type->super.size;
    if (!is_mapped(win) || ompi_datatype_is_predefined(type) == 0 || size > its_value.size() ||
        !is_plain(value) || !is_plain(expected) || !is_plain(result)) {
        return false;
    }
    copy_short<16>(its_value.data(), buffer_of(value, 1, type).bytes());
    copy_short<16>(its_expected.data(), buffer_of(expected, 1, type).bytes());
    return after_poll(access<true>(win, rank, displacement, type, size, [&](std::byte* bytes) {
        copy_short<16>(static_cast<std::byte*>(result), {bytes, size});
        windows::swap_if_equal(bytes, {its_value.data(), size}, {its_expected.data(), size});
    }));
}

}  // namespace at_once
}  // namespace vrdma::osc
