#include "patches/creations.hpp"

#include <climits>
#include <cstring>

#include "core/wire.hpp"
#include "memory/mappings.hpp"

extern "C" {
#include "ompi/attribute/attribute.h"
}

namespace vrdma::patches {
namespace {

/// The first fields of Open MPI's record, whose definition is private. The integers that it reduces
/// lie a few words behind them.
struct Creation {
    opal_object_t object;
    ompi_communicator_t* made;
    ompi_communicator_t** handle;
    ompi_communicator_t* parent;
};
constexpr std::size_t most_words_behind = 12;

/// On a communicator that can be duplicated, the attribute points to its count. On a duplicate that
/// is being made, it is its number.
int duplicates_key = MPI_KEYVAL_INVALID;
AddressRange library_code{};
AddressRange binding_code{};

int count_duplicate(MPI_Comm /*parent*/, int /*key*/, void* /*unused*/, void* count, void* number,
                    int* is_copied) {
    // Until a duplicate has been given a count of its own, it has a number in its place.
    *is_copied = to_wire(count) % 2 == 0 ? 1 : 0;
    if (*is_copied != 0) {
        *static_cast<void**>(number) =
            from_wire(2 * std::uint64_t{++*static_cast<std::uint32_t*>(count)} + 1);
    }
    return MPI_SUCCESS;
}

}  // namespace

void number_duplicates(ompi_communicator_t& parent, std::uint32_t& count) {
    if (duplicates_key == MPI_KEYVAL_INVALID) {
        // An ordinary key would keep Open MPI from ending an MPI Session, so this one counts as
        // predefined. Since 5.0 the caller chooses the number of those.
        duplicates_key = INT_MAX - 1;
        ompi_attribute_fn_ptr_union_t copy{};
        ompi_attribute_fn_ptr_union_t forget{};
        // Before 5.0, Open MPI passes one more argument.
        copy.attr_communicator_copy_fn = reinterpret_cast<decltype(copy.attr_communicator_copy_fn)>(
            reinterpret_cast<void (*)()>(count_duplicate));
        forget.attr_communicator_delete_fn = [](MPI_Comm, int, void*, void*) {
            return MPI_SUCCESS;
        };
        ompi_attr_create_keyval(COMM_ATTR, copy, forget, &duplicates_key, nullptr,
                                OMPI_KEYVAL_PREDEFINED, nullptr);
        library_code = code_around(reinterpret_cast<const void*>(ompi_comm_free));
        binding_code = code_of_function(reinterpret_cast<const void*>(PMPI_Iallreduce));
    }
    ompi_attr_set_c(COMM_ATTR, &parent, &parent.c_keyhash, duplicates_key, &count, true);
}

void stop_numbering_duplicates() {
    duplicates_key = MPI_KEYVAL_INVALID;
}

std::optional<std::uint32_t> creation_of(const void* caller, const void* result,
                                         const ompi_communicator_t& parent) {
    // The memory before a buffer of the program's may not be read.
    if (!library_code.contains(caller) || binding_code.contains(caller)) {
        return std::nullopt;
    }
    const std::uint64_t last = to_wire(result) / sizeof(void*) * sizeof(void*) - sizeof(Creation);
    for (std::size_t words = 0; words < most_words_behind; ++words) {
        const auto& creation =
            *reinterpret_cast<const Creation*>(from_wire(last - words * sizeof(void*)));
        if (creation.parent == &parent) {
            void* number = nullptr;
            int is_set = 0;
            if (creation.made->c_keyhash != nullptr) {
                ompi_attr_get_c(creation.made->c_keyhash, duplicates_key, &number, &is_set);
            }
            return is_set != 0 ? to_wire(number) / 2 : 0;
        }
    }
    return std::nullopt;
}

}  // namespace vrdma::patches
