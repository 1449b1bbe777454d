// A stand-in for libibverbs and the fabric behind it, for what Soft-RoCE cannot show. It is strict:
// a call that the verbs rules forbid aborts the process. All nodes live in one process.
#pragma once

#include <infiniband/verbs.h>

#include <string>
#include <vector>

namespace fabric {

/// A device with one port.
struct Nic {
    std::string name;
    int network = 0;  // it is cabled to those with the same number
    std::vector<ibv_gid_entry> gids;
    std::vector<std::uint16_t> pkeys{0xffff};
    ibv_port_attr port{};
    ibv_device_attr limits{};
    std::uint32_t largest_packet = 4096;  // that its switch lets through
    std::string sysfs;                    // as ibv_device::ibdev_path
};

ibv_gid_entry gid(std::uint32_t index, const std::string& address,
                  ibv_gid_type type = IBV_GID_TYPE_ROCE_V2);
/// These run at 100 Gb/s.
Nic roce(const std::string& name, int network, const std::string& address);
Nic infiniband(const std::string& name, int network, std::uint16_t lid);

struct Device;
/// Each call of ibv_get_device_list shows the next node, and then the last one again. With no node
/// added, there is one with one RoCE device.
std::vector<Device*> add_node(const std::vector<Nic>& nics);
/// Forgets all nodes. Aborts if an object is left on one.
void reset();

enum class Link : std::uint8_t {
    up,
    silent,   // loses all packets; writes among them turn up after the repair
    mute,     // loses those that it sends, acknowledgements too
    down,     // with a port event
    removed,  // every call fails, and nothing completes
};
void set_link(Device* device, Link link);

struct Traffic {
    std::uint64_t bytes;    // of the requests that it has carried out for others
    std::uint64_t atomics;  // among them
    ibv_qp_attr last_connection;
};
Traffic traffic(const Device* device);

/// Makes the Nth call from now that can fail do so; 0 for none.
void fail_call(unsigned n);
/// Whether that call is still to come.
bool failure_pending();

}  // namespace fabric
