// Makes Open MPI's internal headers fit for C++. Include this first, and then those headers inside
// one extern "C" block.
#pragma once

#include <cstdarg>
#include <cstdlib>
#include <cstring>

// Open MPI may have been built by a compiler that has this type. Only its size matters here.
// On Arm, GCC 12 has its limits in C++, and not the type itself.
#if !defined(__FLT16_MAX__) || (defined(__aarch64__) && !defined(__clang__) && __GNUC__ < 13)
#define _Float16 short  // NOLINT: the name is theirs
#endif

#include "opal_config.h"

// Some headers open this block twice and others not at all.
#undef BEGIN_C_DECLS
#undef END_C_DECLS
#define BEGIN_C_DECLS
#define END_C_DECLS

// C++20 has no _Atomic. The compiler's builtins work on the same storage.
#if defined(OPAL_USE_C11_ATOMICS) && OPAL_USE_C11_ATOMICS
#undef OPAL_USE_C11_ATOMICS
#undef OPAL_USE_GCC_BUILTIN_ATOMICS
#define OPAL_USE_C11_ATOMICS 0
#define OPAL_USE_GCC_BUILTIN_ATOMICS 1
#endif
