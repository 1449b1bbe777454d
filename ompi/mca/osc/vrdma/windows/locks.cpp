#include "ompi/mca/osc/vrdma/windows/locks.hpp"

#include <algorithm>
#include <bit>

namespace vrdma::windows {
namespace {

std::optional<Latched> latch_own_lock(const Window& window) {
    return window.by_rank.empty()
               ? std::nullopt
               : std::optional<Latched>(std::in_place, window, *window.by_rank[window.my_rank]);
}

}  // namespace

bool Locks::on_request(Partner& from, LockKind kind) noexcept {
    if (*from.holds != LockKind::none || from.wants != LockKind::none) {
        return false;
    }
    from.wants = kind;
    from.window.lock_queue.push_back(&from);
    grant(from.window);
    return true;
}

void Locks::on_unlock(Partner& from) noexcept {
    Window& window = from.window;
    {
        const auto guard = latch_own_lock(window);
        window.lock->change(*from.holds, LockKind::none);
    }
    Window::Writer& writer = window.writer;
    if (std::exchange(from.outstays, false) && --writer.outstayers == 0) {
        // Holders that are merely slow need more patience. Those that left as soon as readers could
        // pass were waiting for one of them, and more would only slow the program down. But they
        // may give up in the end, so every second round is twice as long, every fourth four times,
        // and so on.
        const Millis time = now();
        constexpr Millis least = Window::Writer::least_patience;
        writer.patience = std::min(least + 2 * (time - *writer.deadline), 4 * writer.patience);
        writer.deadline =
            time + std::max(writer.patience, least * (1L << std::countr_zero(++writer.rounds)));
    }
    grant(window);
}

void Locks::abandon(Partner& partner) noexcept {
    Window& window = partner.window;
    std::erase(window.lock_queue, &partner);
    partner.wants = LockKind::none;
    {
        // The peer may have died between changing the lock and noting that it holds it.
        const auto guard = latch_own_lock(window);
        *window.lock = {0, false, window.lock->has_queue};
        for (auto& [peer, each] : window.partners) {
            window.lock->change(*each.holds, std::exchange(*each.holds, LockKind::none));
        }
    }
    on_unlock(partner);
}

bool Locks::holds_readers_back(Window& window) noexcept {
    Window::Writer& writer = window.writer;
    if (!writer.deadline) {
        writer.deadline = now() + writer.patience;
    } else if (writer.outstayers == 0 && now() > *writer.deadline) {
        for (auto& [peer, partner] : window.partners) {
            partner.outstays = *partner.holds != LockKind::none;
            writer.outstayers += partner.outstays ? 1 : 0;
        }
    }
    return writer.outstayers == 0;
}

int Locks::grant(Window& window) noexcept {
    const auto guard = latch_own_lock(window);
    bool writer_waits = false;
    bool reader_waits = false;
    const std::size_t granted = std::erase_if(window.lock_queue, [&](Partner* partner) {
        const bool is_writer = partner->wants == LockKind::exclusive;
        if (!window.lock->admits(partner->wants)) {
            writer_waits = writer_waits || is_writer;
            return false;
        }
        if (writer_waits && holds_readers_back(window)) {
            reader_waits = true;
            return false;
        }
        if (is_writer) {
            window.writer = {};
        }
        window.lock->change(*partner->holds, std::exchange(partner->wants, LockKind::none));
        tell(transport_, partner->peer, tag::signal, Signal{window.id, Verb::grant});
        return true;
    });
    window.lock->has_queue = !window.lock_queue.empty();
    std::erase(holding_back_, &window);
    if (reader_waits) {
        holding_back_.push_back(&window);
    }
    return static_cast<int>(granted);
}

int Locks::progress() noexcept {
    const auto due = std::ranges::find_if(
        holding_back_, [](const Window* window) { return now() > *window->writer.deadline; });
    return due != holding_back_.end() ? grant(**due) : 0;
}

}  // namespace vrdma::windows
