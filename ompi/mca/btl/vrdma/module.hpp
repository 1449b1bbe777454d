// The one BTL module, which reaches every rank, and the state behind it.
#pragma once

#include "runtime/runtime.hpp"

namespace vrdma::btl {

using mca::runtime;

/// A Fragment as Open MPI sees it.
struct Descriptor : mca_btl_base_descriptor_t, Fragment {
    std::array<mca_btl_base_segment_t, 2> segments;
};

/// A Transfer, and whom to tell of its end.
struct Operation : Transfer {
    mca_btl_base_rdma_completion_fn_t callback;
    void* context;
    void* argument;
    mca_btl_base_registration_handle_t* local_handle;  // if null, any `memory` is ours to remove
};

/// Exists from the component's init to the module's finalize.
class State final : public mca::Client {
  public:
    explicit State(const Settings& settings);

    template <typename T>
    T& take() {
        const std::scoped_lock guard(lock_);
        return std::get<Recycler<T>>(spare_).take();
    }
    template <typename T>
    void give(T& item) {
        const std::scoped_lock guard(lock_);
        std::get<Recycler<T>>(spare_).give(item);
    }

    const std::size_t max_message;
    const bool traces;
    mca_btl_base_module_error_cb_fn_t on_error = nullptr;

  private:
    void receive(Peer& from, Tag tag, Bytes message) noexcept override;
    void sent(Fragment& fragment) noexcept override;
    void transferred(Transfer& transfer) noexcept override;
    void escalate(std::string summary, opal_proc_t* culprit) noexcept override;

    Lock lock_;
    std::tuple<Recycler<Descriptor>, Recycler<Operation>> spare_;
};

extern mca_btl_base_module_t module;
extern State* state;

/// Gives the module its functions and its default parameters.
void prepare_module(mca_btl_base_component_t& component);
void prepare_sends();
void prepare_rdma();
/// Starts the runtime too, and throws as that does.
void start_module(Settings settings, cuda_reg::Options options);

inline Peer& peer_of(mca_btl_base_endpoint_t* endpoint) {
    return *reinterpret_cast<Peer*>(endpoint);
}

inline mca_btl_base_endpoint_t* endpoint_of(Peer* peer) {
    return reinterpret_cast<mca_btl_base_endpoint_t*>(peer);
}

}  // namespace vrdma::btl
