// What osc/vrdma has for one window.
#pragma once

#include "ompi/mca/osc/vrdma/ompi.hpp"
#include "ompi/mca/osc/vrdma/windows/engine.hpp"

namespace vrdma::osc {

/// Exists from the first window until Open MPI closes the component.
extern windows::Engine* engine;

class Module final : public ompi_osc_base_module_t, public windows::Host {
  public:
    /// The module's communicator is its own, and it frees that.
    Module(ompi_win_t& its_win, ompi_communicator_t* its_comm);
    Module(const Module&) = delete;
    Module& operator=(const Module&) = delete;
    ~Module();

    static Module& of(const ompi_win_t* win) { return static_cast<Module&>(*win->w_osc_module); }
    /// Whether that peer is in a window whose errors the program handles.
    static bool handles_loss_of(const Peer& peer);
    /// Open MPI ends without freeing the windows that a program has left.
    static void forget_all();

    /// Opens the window on this rank. Returns once all have, with one of MPI's error codes.
    int open(void** base, std::size_t size, ompi::Unit unit, int flavor,
             opal_info_t* info) noexcept;
    /// What each rank of a mapped window has asked for.
    [[nodiscard]] auto parts() const noexcept { return shared_->parts(); }
    /// Where that rank's part of a mapped window lies in this process.
    [[nodiscard]] void* base_of(int rank) const noexcept;
    [[nodiscard]] bool barrier() const noexcept;

    Peer* find_peer(int rank) noexcept override;

    bool reduce(std::uint8_t effect, std::uint16_t type, Bytes in,
                std::byte* in_out) noexcept override;
    std::optional<cuda_reg::Reduction> device_reduction(std::uint8_t effect,
                                                        std::uint16_t type) noexcept override;
    [[nodiscard]] std::string name() const override;

    ompi_win_t& win;
    ompi_communicator_t* comm;
    windows::Window* window = nullptr;

  private:
    using Part = windows::SharedWindow::Part;

    /// Maps all ranks' parts into each of them. Returns whether that has worked on all.
    bool share_data(Part mine, bool is_required) noexcept;
    /// Gives `shared_` its memory and the window its use, on all ranks or on none. Returns which.
    bool share(bool is_required) noexcept;

    void* allocated_ = nullptr;
    std::optional<windows::SharedWindow> shared_;
};

/// Whether all ranks can map the same memory. They all give the same answer.
bool can_share_memory(ompi_communicator_t* comm) noexcept;
/// The largest of the ranks' values, or INT_MAX if they could not be compared.
int largest_of(int value, ompi_communicator_t* comm) noexcept;

/// These give a module its functions.
void prepare_accesses(ompi_osc_base_module_t& module);
void prepare_epochs(ompi_osc_base_module_t& module);
/// Wraps those functions, if the rank keeps an account of its time.
void time_calls(ompi_osc_base_module_t& module);

/// Empty if the memory is that of a device which vrdma cannot reach.
std::optional<Payload> describe_memory(void* base, std::size_t size) noexcept;

inline int code_of(windows::Error error) noexcept {
    static constexpr std::array codes{MPI_SUCCESS, MPI_ERR_RMA_RANGE, MPI_ERR_RMA_SYNC,
                                      MPI_ERR_RMA_ATTACH, MPI_ERR_OTHER};
    return error == windows::Error::none ? MPI_SUCCESS : codes.at(static_cast<std::size_t>(error));
}

}  // namespace vrdma::osc
