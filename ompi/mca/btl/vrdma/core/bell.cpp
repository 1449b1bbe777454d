#include "core/bell.hpp"

#include <linux/futex.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <climits>

namespace vrdma {

void sleep_on(const std::atomic<std::uint32_t>& word, std::uint32_t value, Nanos longest) noexcept {
    const timespec timeout = timespec_of(longest);
    syscall(SYS_futex, &word, FUTEX_WAIT, value, &timeout);
}

void wake_all_on(const std::atomic<std::uint32_t>& word) noexcept {
    syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
}

bool sleep_on(const std::vector<int>& descriptors, Nanos longest) noexcept {
    std::vector<pollfd> polled;
    polled.reserve(descriptors.size());
    for (const int descriptor : descriptors) {
        polled.push_back({descriptor, POLLIN, 0});
    }
    const timespec timeout = timespec_of(longest);
    return ppoll(polled.data(), polled.size(), &timeout, nullptr) > 0;
}

Bell::Bell() : event_("eventfd", eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

bool Bell::ring(Word& word, std::uint32_t its_news) noexcept {
    if ((word.fetch_or(its_news) & ~news) == 0) {
        return false;
    }
    const std::uint32_t sleeper = word.fetch_and(news);
    if ((sleeper & sleeps_on_word) != 0) {
        wake_all_on(word);
    }
    return (sleeper & sleeps_on_descriptors) != 0;
}

void Bell::ring() noexcept {
    if (ring(*word_, 0)) {
        eventfd_write(event_.number, 1);
    }
}

void Bell::prepare(std::vector<int>& descriptors) noexcept {
    if (!descriptors.empty()) {
        eventfd_t rings = 0;
        eventfd_read(event_.number, &rings);
        descriptors.push_back(event_.number);
    }
    word_->fetch_or(descriptors.empty() ? sleeps_on_word : sleeps_on_descriptors);
}

void Bell::sleep(const std::vector<int>& descriptors, Nanos longest) noexcept {
    if (longest > Nanos::zero() && descriptors.empty()) {
        sleep_on(*word_, sleeps_on_word, longest);
    } else if (longest > Nanos::zero()) {
        sleep_on(descriptors, longest);
    }
    word_->fetch_and(news);
}

}  // namespace vrdma
