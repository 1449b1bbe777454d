#include "ompi/mca/pml/vrdma/layouts.hpp"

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

int forget(MPI_Datatype type, int /*key*/, void* layout, void* /*unused*/) noexcept {
    type->pml_data = 0;
    delete static_cast<Layout*>(layout);
    return MPI_SUCCESS;
}

/// Frees the layout with its datatype. An attribute's delete callback is the only way to hear of
/// that, and its key lasts as long as the attribute.
void tie(Layout* layout, ompi_datatype_t& type) {
    const auto copy_nothing = [](MPI_Datatype, int, void*, void*, void*, int* copied) {
        *copied = 0;
        return MPI_SUCCESS;
    };
    int key = MPI_KEYVAL_INVALID;
    PMPI_Type_create_keyval(copy_nothing, forget, &key, nullptr);
    PMPI_Type_set_attr(&type, key, layout);
    PMPI_Type_free_keyval(&key);
}

}  // namespace

const Layout& layout_of(ompi_datatype_t& type) noexcept {
    const std::atomic_ref cached(type.pml_data);
    std::uint64_t known = cached.load(std::memory_order_acquire);
    if (known == 0) [[unlikely]] {
        auto layout = std::make_unique<Layout>(describe(type.super));
        if (cached.compare_exchange_strong(known, to_wire(layout.get()))) {
            Layout* kept = layout.release();
            known = to_wire(kept);
            if (ompi_datatype_is_predefined(&type) == 0) {
                tie(kept, type);
            }
        }
    }
    return *reinterpret_cast<const Layout*>(from_wire(known));
}

}  // namespace vrdma::pml
