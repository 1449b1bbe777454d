#include "datatypes/layout.hpp"

#include <mutex>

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
    widths_ |= width;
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
    widths_ |= inner.widths_;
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

void Layout::append_to(Flat& flat) const {
    constexpr std::size_t wide_row = 1024;
    constexpr std::size_t worth_a_call = std::size_t{64} << 10U;
    std::size_t next = flat.runs.size();
    flat.runs.resize(next + runs_.size());
    for (const Run& run : runs_) {
        const std::ptrdiff_t stride = run.count > 1 ? run.stride : 0;
        const std::size_t inner_count = run.inner != nullptr ? run.inner->runs_.size() : 0;
        flat.runs[next++] = {run.offset,
                             run.displacement,
                             run.width,
                             stride,
                             static_cast<std::uint32_t>(flat.runs.size()),
                             static_cast<std::uint32_t>(inner_count)};
        flat.bits |= run.offset | run.displacement | run.width | stride;
        if (run.inner != nullptr) {
            run.inner->append_to(flat);
        } else if (run.width < wide_row ||
                   run.width * (stride > 0 ? run.count : 1) < worth_a_call) {
            flat.suits_copy_engine = false;
        }
    }
}

const std::shared_ptr<Layout::Flat>& Layout::flat() const {
    static std::mutex making;
    const std::scoped_lock guard(making);
    if (!flat_) {
        flat_ = std::make_shared<Flat>();
        flat_->top_count = runs_.size();
        append_to(*flat_);
        if (flat_->runs.size() > cuda_reg::Table::most_runs) {
            flat_->runs = std::vector<cuda_reg::kernel::Run>();
        }
    }
    return flat_;
}

std::shared_ptr<const cuda_reg::Table> Layout::table() const {
    return flat()->runs.empty() ? nullptr : flat();
}

bool Layout::suits_copy_engine() const {
    return flat()->suits_copy_engine;
}

}  // namespace vrdma
