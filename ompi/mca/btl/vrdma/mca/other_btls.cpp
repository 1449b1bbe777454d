#include "mca/other_btls.hpp"

#include <atomic>

#include "mca/messages.hpp"
#include "mca/module.hpp"

namespace vrdma::mca {
namespace {

template <typename Item, typename Test>
bool any_in(opal_list_t& list, Test test) {
    for (opal_list_item_t* item = opal_list_get_first(&list); item != opal_list_get_end(&list);
         item = opal_list_get_next(item)) {
        if (test(*reinterpret_cast<Item*>(item))) {
            return true;
        }
    }
    return false;
}

/// The PMLs that lose are closed, and their parameters go with them.
bool pml_is_open(const char* name) {
    return mca_base_var_group_find("ompi", "pml", name) >= 0;
}

std::atomic<bool> watching = false;

/// Open MPI starts the BTLs, chooses a PML, and only then begins to poll.
int check_pml() {
    if (!watching.exchange(false)) {
        return 0;
    }
    opal_progress_unregister(check_pml);
    if (!pml_is_open("ob1") && OPAL_PROC_MY_NAME.vpid == 0) {
        const char* winner = pml_is_open("cm") ? "cm" : "another";
        print(text_of({"bypassed", {pml_is_open("ucx") ? "ucx" : winner}}));
    }
    return 0;
}

}  // namespace

bool asked_for_by_name() {
    const char* selection = opal_btl_base_framework.framework_selection;
    return selection != nullptr && selection[0] != '^' &&
           std::strstr(selection, "vrdma") != nullptr;
}

bool is_open(std::string_view btl) {
    return any_in<mca_base_component_list_item_t>(
        opal_btl_base_framework.framework_components, [btl](const auto& item) {
            return btl == static_cast<const char*>(item.cli_component->mca_component_name);
        });
}

bool has_equal() {
    return any_in<mca_btl_base_selected_module_t>(
        mca_btl_base_modules_initialized, [](const auto& item) {
            return item.btl_module != &module &&
                   item.btl_module->btl_exclusivity == module.btl_exclusivity;
        });
}

void watch_for_bypass() {
    if (asked_for_by_name()) {
        watching = true;
        opal_progress_register(check_pml);
    }
}

void stop_watching_for_bypass() {
    if (watching.exchange(false)) {
        opal_progress_unregister(check_pml);
    }
}

}  // namespace vrdma::mca
