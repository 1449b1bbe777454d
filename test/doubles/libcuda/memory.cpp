// The stand-in's device memory and page-locked host memory.
#include <sys/mman.h>

#include <cstring>

#include "doubles/libcuda/machine.hpp"

using namespace standin;

namespace {

constexpr std::size_t granule = 4096;

CUdeviceptr address_of(const void* pointer) {
    return reinterpret_cast<CUdeviceptr>(pointer);
}

template <typename T>
void put(void* slot, T value) {
    std::memcpy(slot, &value, sizeof value);
}

CUresult describe(Machine& m, CUpointer_attribute attribute, void* slot, CUdeviceptr address) {
    Ranges& ranges = m.is_device(address) ? m.allocations : m.pinned;
    const auto found = ranges.touching(address);
    const bool known = found != ranges.end();
    const unsigned type = m.is_device(address) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    switch (attribute) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            put(slot, known ? type : 0U);
            return CUDA_SUCCESS;
        case CU_POINTER_ATTRIBUTE_CONTEXT:
            put<void*>(slot, known ? found->second.context : nullptr);
            return CUDA_SUCCESS;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED:
            put(slot, 0U);
            return CUDA_SUCCESS;
        default:
            return CUDA_ERROR_NOT_SUPPORTED;
    }
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
    return enter("cuMemAlloc", Needs::context, [&](Machine& m) {
        CUdeviceptr free = m.arena;  // the lowest gap that fits, with a granule between neighbours
        for (const auto& [start, range] : m.allocations) {
            if (free + size + granule <= start) {
                break;
            }
            free = (start + range.size + 2 * granule - 1) / granule * granule;
        }
        if (size == 0 || !m.is_device(free + size)) {
            return size == 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_OUT_OF_MEMORY;
        }
        m.allocations[free] = {size, current()};
        *address = free;
        return CUDA_SUCCESS;
    });
}

CUresult cuMemFree(CUdeviceptr address) {
    return enter("cuMemFree", Needs::context, [&](Machine& m) {
        const auto found = m.allocations.find(address);
        if (found == m.allocations.end()) {
            return CUDA_ERROR_INVALID_VALUE;
        }
        m.run_all();
        madvise(m.backing(address), found->second.size, MADV_DONTNEED);
        m.allocations.erase(found);
        return CUDA_SUCCESS;
    });
}

CUresult cuMemHostRegister(void* base, std::size_t size, unsigned /*flags*/) {
    return enter("cuMemHostRegister", Needs::context, [&](Machine& m) {
        if (m.pinned.touching(address_of(base), size) != m.pinned.end()) {
            return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
        }
        m.pinned[address_of(base)] = {size, current()};
        return CUDA_SUCCESS;
    });
}

CUresult cuMemHostUnregister(void* base) {
    return enter("cuMemHostUnregister", Needs::context, [&](Machine& m) {
        m.run_all();
        return m.pinned.erase(address_of(base)) == 1 ? CUDA_SUCCESS
                                                     : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    });
}

// NOLINTNEXTLINE(readability-non-const-parameter): CUDA's signature
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** slots,
                                CUdeviceptr address) {
    return enter("cuPointerGetAttributes", Needs::init, [&](Machine& m) {
        CUresult result = CUDA_SUCCESS;
        for (unsigned i = 0; i < count && result == CUDA_SUCCESS; ++i) {
            result = describe(m, attributes[i], slots[i], address);
        }
        return result;
    });
}

/// Open MPI asks this of every buffer. cuMemAlloc's memory has no such handle.
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* /*handle*/, void* /*address*/) {
    return CUDA_ERROR_INVALID_VALUE;
}
