// Open MPI tells a component nothing of most objects' lives. But each of its classes has a list of
// constructors and one of destructors, in which a function of ours can stand in for the class's
// own.
#pragma once

#include "openmpi/ompi.hpp"

namespace vrdma::patches {

/// Replaces a function in one of those lists, which end with null. The lists are made anew each
/// time that Open MPI starts.
inline void replace_in(opal_construct_t* list, opal_construct_t old, opal_construct_t fresh) {
    for (; list != nullptr && *list != nullptr; ++list) {
        if (*list == old) {
            *list = fresh;
        }
    }
}

/// Has `forget(object)` called as each object of the class is destroyed. It may be called again.
template <opal_class_t& its_class, void (*forget)(opal_object_t*) noexcept>
void watch_destruction() {
    replace_in(its_class.cls_destruct_array, its_class.cls_destruct, [](opal_object_t* object) {
        forget(object);
        its_class.cls_destruct(object);
    });
}

}  // namespace vrdma::patches
