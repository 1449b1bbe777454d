#include "verbs/affinity.hpp"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace vrdma::verbs {
namespace {

namespace fs = std::filesystem;

/// `list` is a file such as "0-7,16-23". A device that has none is near every core.
bool runs_on_any_of(const fs::path& list) {
    cpu_set_t allowed;
    std::ifstream file(list);
    if (file.peek() == EOF || sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
        return true;
    }
    for (int first = 0; file >> first; file.ignore()) {
        int last = first;
        if (file.peek() == '-') {
            file.ignore() >> last;
        }
        for (int core = first; core <= std::min(last, CPU_SETSIZE - 1); ++core) {
            if (CPU_ISSET(core, &allowed)) {
                return true;
            }
        }
    }
    return false;
}

/// How many bridges two PCI devices both lie under, the host bridge included.
int shared_bridges(const fs::path& one, const fs::path& other) {
    std::error_code missing;  // gives an empty path
    const fs::path a = fs::canonical(one, missing);
    const fs::path b = fs::canonical(other, missing);
    const auto fork = std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first;
    const auto host_bridge = std::find_if(
        a.begin(), fork, [](const fs::path& part) { return part.native().starts_with("pci"); });
    return static_cast<int>(std::distance(host_bridge, fork));
}

}  // namespace

std::uint8_t distance_to(const ibv_device& device, const std::string& gpu) {
    const fs::path entry =
        static_cast<const char*>(device.ibdev_path);  // SYSFS/class/infiniband/NAME
    const fs::path sysfs = entry.parent_path().parent_path().parent_path();
    const int bridges =
        gpu.empty() ? 0 : shared_bridges(entry / "device", sysfs / "bus/pci/devices" / gpu);
    return (runs_on_any_of(entry / "device/local_cpulist") ? 0 : 3) + 2 - std::min(bridges, 2);
}

}  // namespace vrdma::verbs
