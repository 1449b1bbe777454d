// The arguments of a blocking call, in a form by which a repeat of it is found at little cost.
#pragma once

#include <array>
#include <type_traits>

#include "ompi/mca/coll/vrdma/ompi.hpp"

namespace vrdma::coll {

/// Calls with equal signatures have the same plan, as long as their datatypes are predefined. The
/// address of any other datatype may come to stand for a new one.
class Signature {
  public:
    /// The addresses that the call was given, which are no part of its signature.
    struct Buffers {
        const void* in = nullptr;
        void* out = nullptr;
    };

    /// A call that has an array of counts has no signature.
    template <typename... Arguments>
    static constexpr bool exists_for = (!std::is_same_v<Arguments, ompi::Counts> && ...);

    /// `function` tells the operations apart, and `topology` is the serial number of one.
    template <typename... Arguments>
    [[gnu::always_inline]] Signature(std::uintptr_t function, std::uint64_t topology,
                                     Buffers& buffers, Arguments... arguments) noexcept {
        std::size_t used = 2;
        [[maybe_unused]] const auto add = [&]<typename T>(T argument) {
            if constexpr (std::is_same_v<T, const void*>) {
                buffers.in = argument;
            } else if constexpr (std::is_same_v<T, void*>) {
                buffers.out = argument;
            } else if constexpr (std::is_pointer_v<T>) {
                words_.at(used++) = reinterpret_cast<std::uintptr_t>(argument);
            } else {
                words_.at(used++) = static_cast<std::uint64_t>(argument);
            }
        };
        (add(arguments), ...);
        const bool is_in_place = buffers.in == MPI_IN_PLACE;  // NOLINT: Open MPI's macro
        words_[0] = function;
        words_[1] = 4 * topology + (is_in_place ? 2 : buffers.in == buffers.out ? 1 : 0);
        buffers.in = is_in_place ? nullptr : buffers.in;
    }

    /// A number below 2 to the power of `bits`.
    [[nodiscard, gnu::always_inline]] std::size_t hash(unsigned bits) const noexcept {
        const auto& [function, topology, first, second, third, fourth] = words_;
        const std::uint64_t sum =
            function + (topology << 24U) + first + second + (third << 16U) + (fourth << 20U);
        return sum * 0x9e3779b97f4a7c15U >> (64 - bits);
    }
    [[gnu::always_inline]] bool operator==(const Signature& other) const noexcept {
        std::uint64_t difference = 0;
#pragma GCC unroll 6
        for (std::size_t i = 0; i < words_.size(); ++i) {
            difference |= words_.at(i) ^ other.words_.at(i);
        }
        return difference == 0;
    }

  private:
    std::array<std::uint64_t, 6> words_{};
};

}  // namespace vrdma::coll
