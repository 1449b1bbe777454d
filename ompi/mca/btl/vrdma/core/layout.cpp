#include "core/layout.hpp"

namespace vrdma {

bool Layout::Run::extend(std::ptrdiff_t next, std::size_t size) noexcept {
    const std::ptrdiff_t distance = next - displacement;
    if (inner == nullptr && count == 1 && std::cmp_equal(distance, width)) {
        width += size;
        return true;
    }
    if (inner != nullptr || size != width ||
        (count > 1 && distance != static_cast<std::ptrdiff_t>(count) * stride)) {
        return false;
    }
    stride = count++ == 1 ? distance : stride;
    return true;
}

void Layout::add(std::ptrdiff_t displacement, std::size_t width, std::size_t count,
                 std::ptrdiff_t stride) {
    if (std::cmp_equal(stride, width)) {
        width *= std::exchange(count, 1);
    }
    if (width * count > 0 &&
        (count > 1 || runs_.empty() || !runs_.back().extend(displacement, width))) {
        runs_.push_back({size_, displacement, width, count, stride});
    }
    size_ += width * count;
}

void Layout::add(Layout inner, std::size_t count, std::ptrdiff_t stride) {
    if (inner.size_ * count == 0) {
        return;
    }
    const Run& first = inner.runs_.front();
    if (inner.runs_.size() == 1 && first.inner == nullptr &&
        (first.count == 1 || stride == static_cast<std::ptrdiff_t>(first.count) * first.stride)) {
        add(first.displacement, first.width, first.count * count,
            first.count == 1 ? stride : first.stride);
        return;
    }
    const std::size_t width = inner.size_;
    runs_.push_back({size_, 0, width, count, stride, std::make_unique<Layout>(std::move(inner))});
    size_ += width * count;
}

Layout Layout::repeated(std::ptrdiff_t extent) && {
    assert(size_ > 0);
    const std::size_t count = PTRDIFF_MAX / size_;
    Layout all;
    all.add(std::move(*this), count, extent);
    return all;
}

}  // namespace vrdma
