// Open MPI 6 installs headers that use these names, but not the headers that define them. opal.hpp
// puts this file in their place if Open MPI was built on POSIX threads.
#pragma once

#include <pthread.h>
#include <sched.h>

// NOLINTBEGIN(readability-identifier-naming): the names are Open MPI's

using opal_thread_internal_mutex_t = pthread_mutex_t;
using opal_thread_internal_cond_t = pthread_cond_t;

inline constexpr auto opal_thread_internal_mutex_lock = pthread_mutex_lock;
inline constexpr auto opal_thread_internal_mutex_trylock = pthread_mutex_trylock;
inline constexpr auto opal_thread_internal_mutex_unlock = pthread_mutex_unlock;
inline constexpr auto opal_thread_internal_mutex_destroy = pthread_mutex_destroy;
inline constexpr auto opal_thread_internal_cond_signal = pthread_cond_signal;
inline constexpr auto opal_thread_internal_cond_destroy = pthread_cond_destroy;

/// The locks that those headers make are never recursive.
inline int opal_thread_internal_mutex_init(pthread_mutex_t* mutex, bool /*is_recursive*/) {
    return pthread_mutex_init(mutex, nullptr);
}

inline int opal_thread_internal_cond_init(pthread_cond_t* condition) {
    return pthread_cond_init(condition, nullptr);
}

static inline void opal_thread_yield() {
    sched_yield();
}

// NOLINTEND(readability-identifier-naming)
