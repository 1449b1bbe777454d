// The stand-in's virtual memory management. A block of physical memory is named by its GPU's
// ordinal plus one, and lasts only while it is mapped. One on the host has a bit more, and counts
// as the current GPU's.
#include "doubles/libcuda/machine.hpp"

using namespace standin;

constexpr CUmemGenericAllocationHandle on_host_bit = 0x100;

CUresult cuMemGetAllocationGranularity(std::size_t* granularity,
                                       const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
    return answer(granularity, std::size_t{2} << 20U);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t /*alignment*/,
                             CUdeviceptr /*wanted*/, unsigned long long /*flags*/) {
    return enter("cuMemAddressReserve", Needs::init,
                 [&](Machine& m) { return answer(address, m.take_addresses(size)); });
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t /*size*/) {
    return enter("cuMemAddressFree", Needs::init, [&](Machine& m) {
        return m.taken.erase(address) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t /*size*/,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
    return answer(handle, properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE
                              ? properties->location.id + 1
                              : (current()->device + 1) | on_host_bit);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle /*handle*/) {
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, std::size_t size, std::size_t /*offset*/,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
    return enter("cuMemMap", Needs::init, [&](Machine& m) {
        m.add(address, Kind::mapped, size, nullptr, static_cast<int>(handle % on_host_bit - 1))
            .on_host = handle >= on_host_bit;
        return CUDA_SUCCESS;
    });
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t size) {
    return enter("cuMemUnmap", Needs::init, [&](Machine& m) {
        while (m.ranges.touching(address, size) != m.ranges.end()) {
            m.remove(m.ranges.touching(address, size));
        }
        return CUDA_SUCCESS;
    });
}

/// A mapping is open to its own GPU, and to no other.
CUresult cuMemSetAccess(CUdeviceptr /*address*/, std::size_t /*size*/,
                        const CUmemAccessDesc* /*access*/, std::size_t /*count*/) {
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* location,
                        CUdeviceptr address) {
    return enter("cuMemGetAccess", Needs::init, [&](Machine& m) {
        const auto found = m.ranges.touching(address);
        return found != m.ranges.end() && found->second.kind == Kind::mapped
                   ? answer(flags, found->second.device == location->id
                                       ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                       : CU_MEM_ACCESS_FLAGS_PROT_NONE)
                   : CUDA_ERROR_INVALID_VALUE;
    });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
    return enter("cuMemRetainAllocationHandle", Needs::init, [&](Machine& m) {
        const auto found = m.ranges.touching(address_of(address));
        return found != m.ranges.end() && found->second.kind == Kind::mapped
                   ? answer(handle, found->second.device + 1)
                   : CUDA_ERROR_INVALID_VALUE;
    });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                CUmemGenericAllocationHandle handle) {
    *properties = {};
    properties->location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    return answer(&properties->location.id, static_cast<int>(handle - 1));
}
