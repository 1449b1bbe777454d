#include "runtime/mpi_call.hpp"

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <array>

#include "core/mappings.hpp"
#include "ompi/mca/pml/vrdma/ompi.hpp"

namespace vrdma::mca::mpi_call {
namespace {

/// Innermost first. Those past the last are null.
std::array<void*, 64> return_addresses() {
    std::array<void*, 64> frames{};
    backtrace(frames.data(), frames.size());
    return frames;
}

AddressRange library{};

}  // namespace

void prepare() {
    library = code_around(reinterpret_cast<const void*>(PMPI_Init));
    return_addresses();  // the first call loads the unwinder
}

bool is_under_way() noexcept {
    return std::ranges::any_of(return_addresses(),
                               [](const void* frame) { return library.contains(frame); });
}

std::string name() {
    std::string outermost;
    for (const void* frame : return_addresses()) {
        Dl_info place{};
        const std::string_view function =
            library.contains(frame) && dladdr(frame, &place) != 0 && place.dli_sname != nullptr
                ? place.dli_sname
                : "";
        if (function.starts_with("MPI_") || function.starts_with("PMPI_")) {
            outermost = function.substr(function.find('M'));
        } else if (function == "ompi_mpi_finalize") {  // to which MPI_Finalize jumps
            outermost = "MPI_Finalize";
        }
    }
    return outermost;
}

}  // namespace vrdma::mca::mpi_call
