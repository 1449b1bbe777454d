// Makes Open MPI's internal headers fit for C++. Include this first, and then those headers inside
// one extern "C" block.
#pragma once

#include <cstdarg>
#include <cstdint>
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

#if OPAL_MAJOR_VERSION >= 6
// NOLINTBEGIN: these are C's words
#define _Static_assert static_assert
#define _Alignof alignof
// NOLINTEND
// Functions of 6.0 that we never call hand these a void*, as only C allows.
std::intptr_t opal_count_array_create(const void*);
std::intptr_t opal_count_array_create_c(const void*);
std::intptr_t opal_disp_array_create(const void*);
std::intptr_t opal_disp_array_create_c(const void*);

#if !__has_include(MCA_threads_mutex_base_include_HEADER)
#include <string_view>
static_assert(std::string_view(MCA_threads_base_include_HEADER).find("pthreads") !=
              std::string_view::npos);
#undef MCA_threads_base_include_HEADER
#undef MCA_threads_mutex_base_include_HEADER
// NOLINTBEGIN(readability-identifier-naming): the names are Open MPI's
#define MCA_threads_base_include_HEADER "cuda_reg/opal_threads.hpp"
#define MCA_threads_mutex_base_include_HEADER "cuda_reg/opal_threads.hpp"
// NOLINTEND(readability-identifier-naming)
#endif
#endif

// C++20 has no _Atomic. The compiler's builtins work on the same storage.
#if defined(OPAL_USE_C11_ATOMICS) && OPAL_USE_C11_ATOMICS
#undef OPAL_USE_C11_ATOMICS
#undef OPAL_USE_GCC_BUILTIN_ATOMICS
#define OPAL_USE_C11_ATOMICS 0
#define OPAL_USE_GCC_BUILTIN_ATOMICS 1
#endif
