#include "mca/read_ahead.hpp"

#include <algorithm>

#include "mca/device_copies.hpp"
#include "mca/other_btls.hpp"

namespace vrdma::mca {
namespace {

void skip(void* /*to*/, const void* /*from*/, std::size_t /*size*/) noexcept {}

}  // namespace

ReadAhead::Stretch ReadAhead::take(const opal_convertor_t& convertor, std::size_t size) noexcept {
    const std::scoped_lock guard(lock_);
    const auto found = std::ranges::find(stretches_, &convertor, &Stretch::convertor);
    if (found != stretches_.end()) {
        const Stretch stretch = *found;
        stretches_.erase(found);
        return stretch;
    }
    // Beside an equal, we could not tell one message's fragments from the next one's.
    const bool pays = convertor.local_size - convertor.bConverted > size && !has_equal();
    return {&convertor, pays ? transport_.take_scratch() : nullptr};
}

void ReadAhead::forget(const opal_convertor_t& convertor) noexcept {
    if (cuda_reg::Buffer* scratch = take(convertor, SIZE_MAX).scratch) {
        transport_.give_scratch(*scratch);
    }
}

void ReadAhead::fill(Stretch& stretch) noexcept {
    opal_convertor_t ahead;
    OBJ_CONSTRUCT(&ahead, opal_convertor_t);  // NOLINT: Open MPI's macro
    opal_convertor_clone(stretch.convertor, &ahead, 1);
    stretch.start = stretch.convertor->bConverted;
    stretch.end =
        stretch.start + device_copies::pack(ahead, stretch.scratch->data, Transport::scratch_size);
    OBJ_DESTRUCT(&ahead);  // NOLINT
}

std::size_t ReadAhead::pack(opal_convertor_t& convertor, std::byte* to, std::size_t size) noexcept {
    Stretch stretch{&convertor, nullptr};
    if (size <= Transport::scratch_size / 2) {
        stretch = take(convertor, size);
    }
    if (stretch.scratch == nullptr) {
        return device_copies::pack(convertor, to, size);
    }
    const std::size_t position = convertor.bConverted;
    if (position != stretch.next || std::min(position + size, convertor.local_size) > stretch.end) {
        fill(stretch);
    }
    size = ompi::pack_through<skip>(convertor, to, size);  // only it knows where an element ends
    std::memcpy(to, stretch.scratch->data + (position - stretch.start), size);
    stretch.next = position + size;
    if (stretch.next == convertor.local_size) {
        transport_.give_scratch(*stretch.scratch);
    } else {
        const std::scoped_lock guard(lock_);
        stretches_.push_back(stretch);
    }
    return size;
}

}  // namespace vrdma::mca
