// What vrdma's own threads share: how they start, and the descriptors on which they sleep.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <system_error>
#include <thread>

#include "cuda_reg/async_call.hpp"

namespace vrdma {

class FileDescriptor {
  public:
    /// Takes what `call` has just returned. Throws std::system_error if that was a failure.
    FileDescriptor(const char* call, long result) : number(static_cast<int>(result)) {
        if (result < 0) {
            throw std::system_error(errno, std::generic_category(), call);
        }
    }
    FileDescriptor(const FileDescriptor&) = delete;
    FileDescriptor& operator=(const FileDescriptor&) = delete;
    ~FileDescriptor() { close(number); }

    const int number;
};

/// The thread takes no signals but those of its own faults.
/// Throws std::system_error.
template <typename Run>
std::thread start_thread(const char* name, Run run) {
    const cuda_reg::SignalsBlocked blocked;
    std::thread thread(std::move(run));
    pthread_setname_np(thread.native_handle(), name);
    return thread;
}

}  // namespace vrdma
