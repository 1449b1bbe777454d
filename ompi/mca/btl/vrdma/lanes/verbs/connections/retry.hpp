// When to repeat a control message.
#pragma once

#include <algorithm>
#include <random>

#include "core/clock.hpp"
#include "core/wire.hpp"

namespace vrdma::verbs {

inline std::uint32_t random_number() {
    thread_local std::minstd_rand generator(make_secret());
    return generator();
}

/// The first try is due at once. Each pause is about twice the last, and varies by a quarter either
/// way, so that ranks which started together do not keep on colliding.
struct Retry {
    void note_try(Millis time, Millis first_pause, Millis longest_pause) {
        const Millis pause = std::min(first_pause * (1 << std::min(tries, 16U)), longest_pause);
        due = time + pause * (768 + random_number() % 512) / 1024;
        began = tries++ == 0 ? time : began;
    }

    unsigned tries = 0;
    Millis due{};
    Millis began{};
};

}  // namespace vrdma::verbs
