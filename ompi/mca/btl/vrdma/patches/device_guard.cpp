#include "patches/device_guard.hpp"

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <csignal>

#include "memory/mappings.hpp"
#include "openmpi/mpi.hpp"

#include "openmpi/messages.hpp"

namespace vrdma::mca::device_guard {
namespace {

// The driver's cuPointerGetAttribute. It is declared here because a build without cuda.h needs this
// guard too.
int (*get_attribute)(void* value, int attribute, std::uintptr_t address) = nullptr;
constexpr int memory_type_attribute = 2;
constexpr unsigned device_memory_type = 2;

struct sigaction earlier {};
/// Whether that handler may mend a fault, as those of Java, Julia and some collectors do.
bool is_earlier_the_programs = false;
/// The code of Open MPI's core and of its bindings, which are two libraries from 6.0 on.
std::array<AddressRange, 2> mpi_code{};
/// Made in advance, since a signal handler may not allocate.
const std::string* complaint = nullptr;

bool has_no_function(const struct sigaction& action) {
    return action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN;  // NOLINT: its macros
}

bool is_in_mpi() {
    std::array<void*, 64> frames{};
    const int depth = backtrace(frames.data(), frames.size());
    return std::ranges::any_of(std::span(frames).first(depth), [](const void* frame) {
        return mpi_code[0].contains(frame) || mpi_code[1].contains(frame);
    });
}

void end_if_on_device(const siginfo_t& fault) {
    if (unsigned type = 0;
        fault.si_code == SEGV_ACCERR &&
        get_attribute(&type, memory_type_attribute, to_wire(fault.si_addr)) == 0 &&
        type == device_memory_type && is_in_mpi()) {
        [[maybe_unused]] const ssize_t written =
            write(STDERR_FILENO, complaint->data(), complaint->size());
        _exit(EXIT_FAILURE);
    }
}

/// Neither the driver nor the unwinder is safe in a signal handler, so they are called only for a
/// fault that is about to end the process anyway.
void on_fault(int number, siginfo_t* fault, void* context) {
    if (!is_earlier_the_programs) {
        end_if_on_device(*fault);
    }
    if (has_no_function(earlier)) {
        sigaction(number, &earlier, nullptr);
        raise(number);
    } else if ((earlier.sa_flags & SA_SIGINFO) != 0) {
        earlier.sa_sigaction(number, fault, context);
    } else {
        earlier.sa_handler(number);
    }
    // A handler that gives up, as Fortran's does, has raised the signal again.
    if (sigset_t pending; is_earlier_the_programs && sigpending(&pending) == 0 &&
                          sigismember(&pending, number) == 1) {
        end_if_on_device(*fault);
    }
}

const char* likely_cause(bool cuda_copies, bool has_driver) {
    if (!ompi::passes_device_buffers) {
        return "device-without-cuda";
    }
    if (!cuda_copies) {
        return "device-copies-off";
    }
    return has_driver ? "device-unexpected" : "device-unbuilt";
}

bool is_installed() {
    struct sigaction present {};
    sigaction(SIGSEGV, nullptr, &present);
    return present.sa_sigaction == on_fault;
}

}  // namespace

void start(bool cuda_copies, bool has_driver) {
    // Install the handler only once. After an earlier MPI Session, the program may have put its own
    // in front of ours.
    void* driver = complaint == nullptr ? dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) : nullptr;
    void* function = driver != nullptr ? dlsym(driver, "cuPointerGetAttribute") : nullptr;
    if (function == nullptr) {
        return;
    }
    get_attribute = reinterpret_cast<decltype(get_attribute)>(function);
    mpi_code = {code_around(reinterpret_cast<const void*>(ompi_comm_free)),
                code_around(dlsym(RTLD_DEFAULT, "PMPI_Init"))};
    complaint = new std::string(text_of({likely_cause(cuda_copies, has_driver), {}}));
    sigaction(SIGSEGV, nullptr, &earlier);
    is_earlier_the_programs = !has_no_function(earlier) &&
                              !code_around(reinterpret_cast<const void*>(opal_progress))
                                   .contains(reinterpret_cast<const void*>(earlier.sa_handler));
    struct sigaction action = earlier;
    action.sa_sigaction = on_fault;
    action.sa_flags |= SA_SIGINFO;
    sigaction(SIGSEGV, &action, nullptr);
}

void stop() {
    if (is_installed()) {
        sigaction(SIGSEGV, &earlier, nullptr);
        delete std::exchange(complaint, nullptr);
    }
}

}  // namespace vrdma::mca::device_guard
