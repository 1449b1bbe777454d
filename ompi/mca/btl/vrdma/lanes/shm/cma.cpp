#include "lanes/shm/cma.hpp"

#include <sys/prctl.h>
#include <sys/uio.h>

#include <system_error>

namespace vrdma::shm {

Cma::Cma(const Services& services) : services_(services) {
    if (services.settings.shm_cma) {
        // Yama otherwise keeps siblings out. It holds one setting for the process, and this is the
        // one that Open MPI's own shared-memory BTL makes and needs.
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    }
}

bool Cma::works(LocalPeer& peer) noexcept {
    if (peer.cma == LocalPeer::Cma::untried) {
        // Reading the secret also shows that the process id means the same process to us.
        std::uint64_t secret = 0;
        const Range range{to_wire(&secret), peer.address.base, sizeof secret};
        const bool reached = services_.settings.shm_cma &&
                             move(peer, Direction::read, {&range, 1}) &&
                             secret == peer.address.secret;
        peer.cma = reached ? LocalPeer::Cma::works : LocalPeer::Cma::forbidden;
    }
    return peer.cma == LocalPeer::Cma::works;
}

bool Cma::move(LocalPeer& peer, Direction direction, std::span<const Range> ranges) noexcept {
    const auto call = direction == Direction::read ? process_vm_readv : process_vm_writev;
    std::array<iovec, most_ranges> here;
    std::array<iovec, most_ranges> there;
    for (std::size_t done = 0;;) {  // the kernel stops at 2 GiB
        std::size_t count = 0;
        std::size_t total = 0;
        for (const Range& range : ranges) {
            const std::size_t skipped = std::min(range.size, done - std::min(done, total));
            here[count] = {from_wire(range.local + skipped), range.size - skipped};
            there[count] = {from_wire(range.remote + skipped), range.size - skipped};
            count += skipped < range.size ? 1 : 0;
            total += range.size;
        }
        const ssize_t moved =
            count > 0 ? call(peer.address.pid, here.data(), count, there.data(), count, 0) : 0;
        done += std::max<ssize_t>(moved, 0);
        if (done == total) {
            return true;
        }
        if (moved <= 0) {
            if (errno != EFAULT) {  // which concerns one buffer, such as a device's mapping
                peer.cma = LocalPeer::Cma::forbidden;
            }
            services_.listener.fall_back("cross-memory attach: " +
                                         std::generic_category().message(errno));
            return false;
        }
    }
}

}  // namespace vrdma::shm
