// The one BTL module, which reaches every rank, and the state behind it.
#pragma once

#include <optional>
#include <set>

#include "engine/transport.hpp"
#include "mca/memory_hooks.hpp"
#include "mca/ompi.hpp"

namespace vrdma::mca {

/// A Fragment as Open MPI sees it.
struct Descriptor : mca_btl_base_descriptor_t, Fragment {
    std::array<mca_btl_base_segment_t, 2> segments;
};

/// A Transfer, and whom to tell of its end.
struct Operation : Transfer {
    mca_btl_base_rdma_completion_fn_t callback;
    void* context;
    void* argument;
    std::uint64_t hidden_bits;                         // of an atomic operation's result
    mca_btl_base_registration_handle_t* local_handle;  // if null, any `memory` is ours to remove
};

/// Exists from the component's init to the module's finalize.
class Runtime final : public TransportCallbacks {
  public:
    /// Throws Error, or another std::exception.
    Runtime(Settings settings, cuda_reg::Options options, Counters& its_counters);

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

    int progress() noexcept {
        if (registrations_.has_stale()) [[unlikely]] {  // batch systems count what stays pinned
            const std::scoped_lock guard(transport.lock());
            registrations_.sweep();
        }
        return transport.progress();
    }

    /// Throws std::runtime_error. Peers get the last that was published before MPI_Init ends.
    void publish() const;
    void fail(const Notice& why, Peer* culprit) noexcept override;

    /// Set by pml/vrdma, whose requests can carry the error. See Matcher::can_outlive().
    bool (*can_outlive)(const Peer& peer) = nullptr;
    /// Peers for which no lane was found, so that none is looked up or counted twice.
    std::set<PeerId> without_lane;

    const std::size_t max_message;
    const bool traces;
    const bool relocks;  // see relock.hpp
    Counters& counters;
    mca_btl_base_module_error_cb_fn_t on_error = nullptr;
    cuda_reg::Registry registry;
    Transport transport;
    std::atomic<bool> has_device_window = false;  // or has had

  private:
    /// Hands an error to Open MPI, which ends the job unless it runs ULFM.
    void escalate(const std::string& cause, const Peer* culprit) const noexcept;
    void receive(Peer& from, Tag tag, Bytes message) noexcept override;
    void sent(Fragment& fragment) noexcept override;
    void transferred(Transfer& transfer) noexcept override;
    void warn(const Notice& notice) noexcept override;
    void log(const std::string& line) noexcept override;
    void trace(const Peer& peer, const std::string& step) noexcept override;
    Entry acquire(void* base, std::size_t size, Access access, RailSet rails) noexcept override {
        return registrations_.acquire(base, size, access, rails);
    }
    void release(Entry entry) noexcept override { registrations_.release(entry); }

    RegistrationCache registrations_;   // after the transport, whose domains must outlive it
    std::optional<MemoryHooks> hooks_;  // only with a verbs lane
    Lock lock_{opal_uses_threads};
    std::tuple<Recycler<Descriptor>, Recycler<Operation>> spare_;
};

extern mca_btl_base_module_t module;
/// A plain pointer: a program that exits without MPI_Finalize must not run the destructors.
extern Runtime* runtime;

/// Gives the module its functions and its default parameters.
void prepare_module(mca_btl_base_component_t& component);
void prepare_sends();
void prepare_rdma();
void send_own_swaps_to_device();

/// Null, perhaps with a warning, if no lane reaches it.
Peer* find_peer(opal_process_name_t name);

inline Peer& peer_of(mca_btl_base_endpoint_t* endpoint) {
    return *reinterpret_cast<Peer*>(endpoint);
}

inline mca_btl_base_endpoint_t* endpoint_of(Peer* peer) {
    return reinterpret_cast<mca_btl_base_endpoint_t*>(peer);
}

}  // namespace vrdma::mca
