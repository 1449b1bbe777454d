// Which protocol carries a message to one peer, by its kind of memory, its gaps and its size.
#pragma once

#include <string>
#include <vector>

#include "lanes/lane.hpp"

namespace vrdma::matching {

enum class Way : std::uint8_t {
    eager,     // the data goes at once, and the send ends
    pushed,    // the data goes at once, and the send ends when it is matched
    read,      // an Rts goes, and the receiver gets the data as it sees fit
    streamed,  // an Rts goes, and the sender writes the data once the receiver asks
};

class Protocols {
  public:
    struct Row {
        std::size_t longest_eager;
        std::size_t longest_pushed;
        Way longer;
        /// For a long message that the sender should spend no more time on. It may have left MPI,
        /// have many under way, or have to share its core.
        Way unattended;
        /// Ranks that take turns on a core cannot overlap two copies, so one by the kernel may be
        /// faster.
        bool reads_on_shared_core = false;
        /// Whether the endpoint's PathChooser may have a message read that would be copied twice.
        bool asks_chooser = false;

        [[nodiscard]] Way way_for(std::size_t size) const noexcept {
            return size <= longest_eager    ? Way::eager
                   : size <= longest_pushed ? Way::pushed
                                            : longer;
        }
    };

    Protocols(const Peer& peer, const Services& services);

    [[nodiscard]] const Row& row_for(const Payload& payload) const noexcept {
        return rows_[(payload.device != nullptr ? 2 : 0) + (payload.layout != nullptr ? 1 : 0)];
    }
    /// A line for each row.
    [[nodiscard]] std::vector<std::string> describe() const;

  private:
    std::array<Row, 4> rows_;
};

/// The most data that goes before its receive is posted, if the peer takes that much.
std::size_t longest_eager(const Settings& settings, bool on_device) noexcept;

}  // namespace vrdma::matching
