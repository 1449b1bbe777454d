#include "ompi/mca/pml/vrdma/layouts.hpp"

#include "core/wire.hpp"
#include "patches/classes.hpp"

#include <atomic>
#include <mutex>

extern "C" {
#include "opal/datatype/opal_datatype_internal.h"
}

namespace vrdma::pml {
namespace {

/// A description is a list of groups of blocks, and of loops. A loop's own entries follow it, and
/// the last of those only closes it.
Layout read_description(std::span<const dt_elem_desc_t> entries) {
    Layout layout;
    while (!entries.empty()) {
        const dt_elem_desc_t& entry = entries.front();
        if (entry.elem.common.type == OPAL_DATATYPE_LOOP) {
            layout.add(read_description(entries.subspan(1, entry.loop.items - 1)), entry.loop.loops,
                       entry.loop.extent);
            entries = entries.subspan(entry.loop.items + 1);
        } else {
            const std::size_t element = opal_datatype_basicDatatypes[entry.elem.common.type]->size;
            layout.add(entry.elem.disp, entry.elem.blocklen * element, entry.elem.count,
                       entry.elem.extent);
            entries = entries.subspan(1);
        }
    }
    return layout;
}

Layout describe(const opal_datatype_t& type) {
    Layout element;
    if ((type.flags & OPAL_DATATYPE_FLAG_CONTIGUOUS) != 0) {
        element.add(type.true_lb, type.size);
    } else {
        const dt_type_desc_t& best = type.opt_desc.used > 0 ? type.opt_desc : type.desc;
        element = read_description({best.desc, best.used});
    }
    assert(element.size() == type.size);
    return std::move(element).repeated(type.ub - type.lb);
}

void forget(opal_object_t* object) noexcept {
    auto& type = *reinterpret_cast<ompi_datatype_t*>(object);
    delete reinterpret_cast<Layout*>(from_wire(std::exchange(type.pml_data, 0)));
}

}  // namespace

void start_keeping_layouts() {
    patches::watch_destruction<ompi_datatype_t_class, forget>();
}

const Layout& layout_of(ompi_datatype_t& type) noexcept {
    const std::atomic_ref cached(type.pml_data);
    std::uint64_t known = cached.load(std::memory_order_acquire);
    if (known == 0) [[unlikely]] {
        auto layout = std::make_unique<Layout>(describe(type.super));
        if (cached.compare_exchange_strong(known, to_wire(layout.get()))) {
            known = to_wire(layout.release());
        }
    }
    return *reinterpret_cast<const Layout*>(from_wire(known));
}

}  // namespace vrdma::pml
