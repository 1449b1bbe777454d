// Preloaded into a rank, to keep its control thread inside munmap() for most of the time in which
// MPI_Init may rewrite that function. A real thread is there only while it sets up its heap.
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <thread>

using namespace std::chrono_literals;

#pragma GCC visibility push(default)

/// The control thread calls this each time that it wakes.
extern "C" int eventfd_read(int descriptor, eventfd_t* value) {
    for (const auto end = std::chrono::steady_clock::now() + 300ms;
         std::chrono::steady_clock::now() < end;) {
        for (int call = 0; call < 1000; ++call) {
            munmap(nullptr, 1);
        }
    }
    return read(descriptor, value, sizeof *value) < 0 ? -1 : 0;
}

/// The main thread calls this right after it has started the control thread.
extern "C" int pthread_setname_np(pthread_t /*thread*/, const char* /*name*/) noexcept {
    std::this_thread::sleep_for(50ms);
    return 0;
}

#pragma GCC visibility pop
