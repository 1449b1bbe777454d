// The module's life and its errors.
#include "ompi/mca/btl/vrdma/module.hpp"

namespace vrdma::btl {

mca_btl_base_module_t module;
State* state = nullptr;

namespace {

int add_procs(mca_btl_base_module_t* /*module*/, std::size_t count, opal_proc_t** procs,
              mca_btl_base_endpoint_t** endpoints, opal_bitmap_t* reachable) noexcept {
    for (std::size_t i = 0; i < count; ++i) {
        endpoints[i] = endpoint_of(mca::find_peer_without_tcp(procs[i]->proc_name));
        if (endpoints[i] != nullptr && reachable != nullptr) {
            opal_bitmap_set_bit(reachable, static_cast<int>(i));
        }
    }
    return OPAL_SUCCESS;
}

/// This is the last moment at which it is safe to wait for peers, because the launcher is gone
/// before finalize().
int del_procs(mca_btl_base_module_t* /*module*/, std::size_t count, opal_proc_t** /*procs*/,
              mca_btl_base_endpoint_t** endpoints) noexcept {
    for (mca_btl_base_endpoint_t* endpoint : std::span(endpoints, count)) {
        if (endpoint != nullptr) {
            runtime->transport.flush(peer_of(endpoint));
        }
    }
    return OPAL_SUCCESS;
}

int register_error(mca_btl_base_module_t* /*module*/,
                   mca_btl_base_module_error_cb_fn_t callback) noexcept {
    state->on_error = callback;
    return OPAL_SUCCESS;
}

int finalize(mca_btl_base_module_t* /*module*/) noexcept {
    runtime->client = nullptr;
    delete std::exchange(state, nullptr);
    runtime->remove_user();
    return OPAL_SUCCESS;
}

}  // namespace

void prepare_module(mca_btl_base_component_t& component) {
    module = {};
    module.btl_component = &component;
    module.btl_add_procs = add_procs;
    module.btl_del_procs = del_procs;
    module.btl_register_error = register_error;
    module.btl_finalize = finalize;
    module.btl_dump = mca_btl_base_dump;
    // Below self, sm and smcuda and above tcp, for jobs that leave the choice to Open MPI.
    module.btl_exclusivity = MCA_BTL_EXCLUSIVITY_DEFAULT;
    module.btl_latency = 2;          // microseconds
    module.btl_bandwidth = 100'000;  // megabits a second
    prepare_sends();
    prepare_rdma();
}

void start_module(Settings settings, cuda_reg::Options options) {
    mca::Runtime::start(std::move(settings), std::move(options));
    runtime->client = state = new State(runtime->transport.services().settings);
}

State::State(const Settings& settings)
    : max_message(settings.max_message), traces(settings.trace) {}

void State::escalate(std::string summary, opal_proc_t* culprit) noexcept {
    if (on_error == nullptr) {
        std::_Exit(EXIT_FAILURE);
    }
    on_error(&module, MCA_BTL_ERROR_FLAGS_FATAL, culprit, summary.data());
}

}  // namespace vrdma::btl
