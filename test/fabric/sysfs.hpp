// Two nodes, of which the first has a sysfs of the test's own.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "fabric/cluster.hpp"

namespace vrdma::test {

namespace fs = std::filesystem;

/// The stand-in's second GPU lies under pci0/root0/switch.
class Sysfs : public Cluster {
  protected:
    Sysfs() {
        fs::create_directories(root_ / "bus/pci/devices");
        fs::create_directories(root_ / "devices/pci0/root0/switch/gpu");
        fs::create_symlink(root_ / "devices/pci0/root0/switch/gpu",
                           root_ / "bus/pci/devices/0000:ba:00.0");
    }
    ~Sysfs() override { fs::remove_all(root_); }

    Nic placed(int number, const std::string& under, bool near_us, int node = 1) {
        Nic nic = rail(number, node);
        nic.sysfs = root_ / "class/infiniband" / nic.name;
        const fs::path device = root_ / "devices" / under / nic.name;
        fs::create_directories(nic.sysfs);
        fs::create_directories(device);
        fs::remove(nic.sysfs + "/device");
        fs::create_symlink(device, nic.sysfs + "/device");
        std::ofstream(device / "local_cpulist") << "1020-1023" << (near_us ? ",0-1000\n" : "\n");
        return nic;
    }

  private:
    const fs::path root_ = fs::temp_directory_path() / ("vrdma-sysfs-" + std::to_string(getpid()));
};

}  // namespace vrdma::test
