// A thread's rounding mode, and whether it flushes tiny numbers to zero. Any thread may carry out a
// reduction, and does so in the mode of the thread that asked for it.
#pragma once

#include <fpu_control.h>

#include <cstdint>

namespace vrdma {

/// The processor's own bits, arranged so that the mode in which a program starts is 0.
enum class FloatMode : std::uint16_t { standard };

/// While this lives, the calling thread computes in the given mode.
class InFloatMode {
  public:
    explicit InFloatMode(FloatMode mode) noexcept : before_(current()), differs_(mode != before_) {
        if (differs_) [[unlikely]] {
            set(mode);
        }
    }
    InFloatMode(const InFloatMode&) = delete;
    InFloatMode& operator=(const InFloatMode&) = delete;
    ~InFloatMode() {
        if (differs_) [[unlikely]] {
            set(before_);
        }
    }

    static FloatMode current() noexcept {
        fpu_control_t word = 0;
        _FPU_GETCW(word);
        unsigned bits = ((word ^ _FPU_DEFAULT) & control_bits) >> control_shift;
#ifdef __x86_64__
        bits |= __builtin_ia32_stmxcsr() & vector_bits;
#endif
        return static_cast<FloatMode>(bits);
    }

  private:
#ifdef __x86_64__
    // The control word has the rounding and the precision of long double. The vector unit has the
    // rounding of all other types, and the two flags that flush to zero.
    static constexpr unsigned control_bits = 0x0f00;
    static constexpr unsigned control_shift = 0;
    static constexpr unsigned vector_bits = 0xe040;
#else
    // On Arm, one register has the rounding and the flag that flushes to zero.
    static constexpr unsigned control_bits = 0x01c0'0000;
    static constexpr unsigned control_shift = 16;
#endif

    static void set(FloatMode mode) noexcept {
        const auto bits = static_cast<unsigned>(mode);
        fpu_control_t word = 0;
        _FPU_GETCW(word);
        word = (word & ~control_bits) | ((bits << control_shift ^ _FPU_DEFAULT) & control_bits);
        _FPU_SETCW(word);
#ifdef __x86_64__
        __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~vector_bits) | (bits & vector_bits));
#endif
    }

    const FloatMode before_;
    const bool differs_;
};

}  // namespace vrdma
