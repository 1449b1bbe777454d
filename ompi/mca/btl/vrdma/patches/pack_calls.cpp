#include "patches/pack_calls.hpp"

#include "memory/mappings.hpp"
#include "openmpi/mpi.hpp"
#include "patches/classes.hpp"

namespace vrdma::patches {
namespace {

thread_local PackCall pack_call;
AddressRange pack_code{};
AddressRange unpack_code{};

void construct_convertor(opal_object_t* object) noexcept {
    opal_convertor_t_class.cls_construct(object);
    const void* caller = __builtin_return_address(0);
    if (pack_code.contains(caller) || unpack_code.contains(caller)) {
        pack_call = {reinterpret_cast<opal_convertor_t*>(object), pack_code.contains(caller)};
    }
}

void destruct_convertor(opal_object_t* object) noexcept {
    if (reinterpret_cast<opal_convertor_t*>(object) == pack_call.convertor) {
        pack_call = {};
    }
    opal_convertor_t_class.cls_destruct(object);
}

}  // namespace

void start_watching_pack_calls() {
    pack_code = code_of_function(reinterpret_cast<const void*>(PMPI_Pack));
    unpack_code = code_of_function(reinterpret_cast<const void*>(PMPI_Unpack));
    opal_class_t& its_class = opal_convertor_t_class;
    opal_class_initialize(&its_class);
    replace_in(its_class.cls_construct_array, its_class.cls_construct, construct_convertor);
    replace_in(its_class.cls_destruct_array, its_class.cls_destruct, destruct_convertor);
}

void stop_watching_pack_calls() {
    opal_class_t& its_class = opal_convertor_t_class;
    replace_in(its_class.cls_construct_array, construct_convertor, its_class.cls_construct);
    replace_in(its_class.cls_destruct_array, destruct_convertor, its_class.cls_destruct);
}

PackCall& this_pack_call() noexcept {
    return pack_call;
}

}  // namespace vrdma::patches
