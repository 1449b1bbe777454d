#include "ompi/mca/osc/vrdma/windows/shared_window.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <tuple>

#include "core/copy.hpp"
#include "core/wire.hpp"
#include "cuda_reg/round_up.hpp"

namespace vrdma::windows {

Latch::Latch() noexcept {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&mutex_, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

void Latch::lock() noexcept {
    // Most holders are done sooner than this rank could sleep and wake.
    constexpr int tries = 64;
    int result = pthread_mutex_trylock(&mutex_);
    for (int tried = 0; result == EBUSY; ++tried) {
        pause_briefly();
        result = tried < tries ? pthread_mutex_trylock(&mutex_) : pthread_mutex_lock(&mutex_);
    }
    if (result == EOWNERDEAD) {
        pthread_mutex_consistent(&mutex_);
    }
}

SharedWindow::SharedWindow(std::vector<Part> parts)
    : parts_(std::move(parts)), size_(cuda_reg::whole_pages(parts_.size() * control_size())) {
    constexpr std::size_t too_large = std::size_t{1} << 60U;  // which keeps the sums from wrapping
    for (const Part& part : parts_) {
        offsets_.push_back(cuda_reg::round_up(size_, part.alignment));
        size_ = std::min(offsets_.back() + std::min(part.size, too_large), too_large);
        alignment_ = std::max(alignment_, part.alignment);
    }
}

std::size_t SharedWindow::control_size() const noexcept {
    return sizeof(Control) + cuda_reg::round_up(parts_.size(), cache_line);
}

int SharedWindow::make() {
    auto [memory, id] = make_shared_memory(size_, false);
    place(std::move(memory));
    for (std::size_t rank = 0; rank < parts_.size(); ++rank) {
        new (&control_of(static_cast<int>(rank))) Control;
    }
    return id;
}

void SharedWindow::attach(int id) {
    place(attach_shared_memory(id));
}

void SharedWindow::place(Mapping memory) {
    const std::size_t size = memory.get_deleter().size;
    if (to_wire(memory.get()) % alignment_ == 0) {
        memory_ = std::move(memory);
        return;
    }
    void* room = mmap(nullptr, size + alignment_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) {  // NOLINT: the C library's macro
        throw std::system_error(errno, std::generic_category(), "mmap");
    }
    const std::size_t skipped = -to_wire(room) % alignment_;
    std::byte* start = static_cast<std::byte*>(room) + skipped;
    munmap(room, skipped);
    munmap(start + size, alignment_ - skipped);
    Mapping placed(start, {size});
    if (mremap(memory.get(), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != start) {
        throw std::system_error(errno, std::generic_category(), "mremap");
    }
    std::ignore = memory.release();  // it has moved
    memory_ = std::move(placed);
}

}  // namespace vrdma::windows
