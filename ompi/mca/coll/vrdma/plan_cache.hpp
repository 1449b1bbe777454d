// The plans of recent calls, as programs repeat theirs. All communicators and all three forms of a
// collective share it. The caller holds the transport's lock.
#pragma once

#include <array>

#include "ompi/mca/coll/vrdma/plans/collectives.hpp"
#include "ompi/mca/coll/vrdma/plans/shared_plan.hpp"

namespace vrdma::coll {

class PlanCache {
  public:
    static constexpr std::size_t most_bytes = std::size_t{16} << 20U;

    /// The reference is valid until the next call.
    [[gnu::always_inline]] const SharedPlan& find(const Topology& topology, const Shape& shape,
                                                  const Lists& lists) {
        std::uint64_t sum =
            (topology.serial() << 44U) + (shape.size << 12U) +
            (static_cast<std::uint64_t>(shape.root) << 32U) +
            static_cast<std::uint64_t>(shape.kind) + (shape.in_place ? 16 : 0) +
            (shape.is_coarse ? 32 : 0) + (static_cast<std::uint64_t>(shape.storages[0]) << 6U) +
            (static_cast<std::uint64_t>(shape.storages[1]) << 8U) + (shape.element << 26U);
        for (const std::size_t size : lists.sizes) {
            sum = sum * 31 + size;
        }
        Entry& entry = entries_[sum * 0x9e3779b97f4a7c15U >> (64 - bits)];
        if (entry.topology != topology.serial() || entry.shape != shape ||
            (shape.is_uneven && entry.lists != lists)) [[unlikely]] {
            replace(entry, topology, shape, lists);
        }
        return entry.plan;
    }

    void clear() noexcept {
        std::ranges::fill(entries_, Entry{});
        bytes_ = 0;
    }
    [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

  private:
    static constexpr unsigned bits = 8;

    struct Entry {
        std::uint64_t topology = 0;
        Shape shape;
        Lists lists;
        SharedPlan plan;
        std::size_t bytes = 0;
    };

    /// The newest plan is kept even if it alone is over the limit.
    [[gnu::noinline]] void replace(Entry& entry, const Topology& topology, const Shape& shape,
                                   const Lists& lists) {
        const SharedPlan plan(make_plan(topology, shape, lists));
        const std::size_t size =
            plan->steps.capacity() * sizeof(Step) + lists.sizes.size() * sizeof(std::size_t);
        if (bytes_ - entry.bytes + size > most_bytes) {
            clear();
        }
        bytes_ += size - entry.bytes;
        entry = {topology.serial(), shape, lists, plan, size};
    }

    std::array<Entry, 1U << bits> entries_;
    std::size_t bytes_ = 0;
};

}  // namespace vrdma::coll
