#include "core/settings.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <csignal>

#include "core/notice.hpp"
#include "parsing/text.hpp"

namespace vrdma {
namespace {

using parsing::parse_size;
using parsing::tidy;
using Text = std::string_view;

constexpr std::size_t kib = 1024;
constexpr std::size_t mib = kib * kib;

/// The items of a list, between commas or blanks.
std::vector<std::string> split(Text text) {
    std::vector<std::string> items(1);
    for (const char c : tidy(text)) {
        if (c == ',' || c == ' ' || c == '\t') {
            items.emplace_back();
        } else {
            items.back() += c;
        }
    }
    std::erase(items, "");
    return items;
}

template <typename Field, typename Value>
bool store(Field& field, const std::optional<Value>& value) {
    if (value) {
        field = Field(*value);
    }
    return value.has_value();
}

bool store_or_auto(std::optional<std::size_t>& field, Text text, std::size_t min, std::size_t max) {
    field.reset();
    return tidy(text) == "auto" || tidy(text) == "-1" || store(field, parse_size(text, min, max));
}

bool parse_lanes(Settings& settings, Text text) {
    std::vector<std::string> names = split(text);
    settings.self_lane = std::erase(names, "self") > 0;
    settings.shm_lane = std::erase(names, "shm") > 0;
    settings.verbs_lane = std::erase(names, "verbs") > 0;
    return names.empty() && (settings.self_lane || settings.shm_lane || settings.verbs_lane);
}

bool parse_signal(Settings& settings, Text text) {
    const std::string word = tidy(text);
    const Text name = Text(word).substr(word.starts_with("sig") ? 3 : 0);
    settings.report_signal = 0;
    for (const auto& [known, number] : {std::pair("usr1", SIGUSR1), std::pair("usr2", SIGUSR2),
                                        std::pair("quit", SIGQUIT), std::pair("urg", SIGURG)}) {
        settings.report_signal += name == known || name == std::to_string(number) ? number : 0;
    }
    return settings.report_signal != 0 || name.empty() || name == "none" || name == "0";
}

bool parse_ports(PortList& list, Text text) {
    list = {std::string(text), {}};
    for (const std::string& item : split(text)) {
        const std::size_t colon = item.find(':');
        PortName name{item.substr(0, colon)};
        if (name.device.empty() ||
            (colon != std::string::npos &&
             !store(name.port, parse_size(item.substr(colon + 1), 1, UINT8_MAX)))) {
            return false;
        }
        list.names.push_back(name);
    }
    return true;
}

bool parse_shm_path(Settings& settings, Text text) {
    const std::string name = tidy(text);
    settings.shm_path.reset();
    if (name == "ring" || name == "cma") {
        settings.shm_path = name == "ring" ? ShmPath::ring : ShmPath::cma;
    }
    return settings.shm_path || name == "auto";
}

constexpr const char* port_lists = "a list of devices or ports, such as mlx5_0,mlx5_1:2";

constexpr std::array table{
    Parameter{"lanes", "self,shm,verbs", 2,
              "The lanes that may carry data: self within a process, shm within a node, verbs over "
              "InfiniBand or RoCE. Each peer gets the first, in that order, that reaches it",
              "a list of one or more of self, shm and verbs", parse_lanes},
    Parameter{"if_include", "", 1,
              "The only RDMA ports to use. If it is empty, a rank takes all active ports, or the "
              "four nearest if there are more. It cannot be set together with if_exclude",
              port_lists, [](Settings& s, Text text) { return parse_ports(s.if_include, text); }},
    Parameter{"if_exclude", "", 1,
              "RDMA ports to leave alone. It cannot be set together with if_include", port_lists,
              [](Settings& s, Text text) { return parse_ports(s.if_exclude, text); }},
    Parameter{"gid_index", "auto", 3,
              "The entry of each port's GID table to use. auto prefers RoCE v2, then a routable "
              "address, then IPv4",
              "auto, or an index from 0 to 255",
              [](Settings& s, Text text) { return store_or_auto(s.gid_index, text, 0, 255); }},
    Parameter{
        "receive_buffers", "auto", 4,
        "Receive buffers pre-posted on each port's shared receive queue. auto starts with 2 MiB "
        "for all ports, and grows on demand to 512 each. It stops sooner on a node of over 32 "
        "ranks, or at a quarter of the memory that may be pinned. More than the device holds gets "
        "a warning",
        "auto, or a count from 4 to 65536",
        [](Settings& s, Text text) { return store_or_auto(s.receive_buffers, text, 4, 64 * kib); }},
    Parameter{
        "max_registered", "auto", 4,
        "The most memory that a rank pins with verbs, counted once for each port as ulimit -l "
        "counts it, queues included. What does not fit is staged. auto is the hard limit of "
        "ulimit -l, or none with CAP_IPC_LOCK",
        "auto, or a size such as 512M or 4G",
        [](Settings& s, Text text) { return store_or_auto(s.max_registered, text, 1, SIZE_MAX); }},
    Parameter{"pkey", "auto", 3,
              "The InfiniBand partition, by its key; the membership bit does not matter. Ports "
              "outside it are left alone. auto is the default partition if the port is a full "
              "member of it, and else the lowest of which it is",
              "auto, or a key from 0x0001 to 0xffff other than 0x8000",
              [](Settings& s, Text text) {
                  return store_or_auto(s.pkey, text, 1, UINT16_MAX) && s.pkey != 0x8000;
              }},
    Parameter{"relaxed_ordering", "1", 6,
              "Whether host memory that no peer writes to is registered with PCIe relaxed ordering",
              parsing::switch_values,
              [](Settings& s, Text text) {
                  return store(s.relaxed_ordering, parsing::parse_switch(text));
              }},
    Parameter{
        "service_level", "0", 5,
        "The InfiniBand service level of every packet; on RoCE, its VLAN priority",
        "a level from 0 to 15",
        [](Settings& s, Text text) { return store(s.service_level, parse_size(text, 0, 15)); }},
    Parameter{"traffic_class", "auto", 5,
              "The traffic class of every RoCE packet: four times the DSCP value, plus the ECN "
              "bits. auto "
              "is the class that the port is configured with, or else 106",
              "auto, or a class from 0 to 255",
              [](Settings& s, Text text) { return store_or_auto(s.traffic_class, text, 0, 255); }},
    Parameter{
        "datagrams", "1", 5,
        "Whether messages go as UD datagrams to peers that have no connection. Without "
        "that, each peer gets a connection at its first message",
        parsing::switch_values,
        [](Settings& s, Text text) { return store(s.datagrams, parsing::parse_switch(text)); }},
    Parameter{
        "connected_peers", "auto", 5,
        "The most peers that a rank makes connections to while datagrams can carry their messages. "
        "auto is as many as the device's queue pairs and the pinned memory allow, and on a node of "
        "many ranks 6144 among them. With 0, all goes "
        "as datagrams",
        "auto, or a count from 0 to 65536",
        [](Settings& s, Text text) { return store_or_auto(s.connected_peers, text, 0, 64 * kib); }},
    // With this default, a port gives up in about two seconds. Giving up too soon costs only a
    // replay.
    Parameter{"ack_timeout", "16", 6,
              "How long a port waits for each acknowledgement: 4.096 microseconds times two to "
              "this power",
              "a power from 1 to 31",
              [](Settings& s, Text text) { return store(s.ack_timeout, parse_size(text, 1, 31)); }},
    // The default is not 7, because Soft-RoCE takes that to mean for ever.
    Parameter{"retry_count", "6", 6,
              "How often a port repeats a packet before traffic moves to another rail or a new "
              "connection",
              "a count from 0 to 7",
              [](Settings& s, Text text) { return store(s.retry_count, parse_size(text, 0, 7)); }},
    Parameter{"peer_timeout", "60", 3,
              "Seconds for which a peer may be out of reach over verbs before the job gets an "
              "error. A peer that is computing is not out of reach; one stopped in a debugger is",
              "seconds from 1 to 1000000, or a time such as 5m or 2h",
              [](Settings& s, Text text) {
                  return store(s.peer_timeout, parsing::parse_seconds(text, 1, 1'000'000));
              }},
    Parameter{"pipeline_chunk_size", "512k", 4,
              "Size of a bounce buffer: the largest piece in which device memory, and host memory "
              "that cannot be reached directly, is staged",
              "a size from 4k to 64M, such as 65536, 64k or 1M",
              [](Settings& s, Text text) {
                  return store(s.chunk_size, parse_size(text, 4 * kib, 64 * mib));
              }},
    Parameter{"background_progress", "1", 4,
              "Whether a thread goes on with a rank's transfers while that rank is outside MPI",
              parsing::switch_values,
              [](Settings& s, Text text) {
                  return store(s.background_progress, parsing::parse_switch(text));
              }},
    Parameter{"spin", "0", 4,
              "Whether a rank that waits keeps its core busy. With 0 it gives way to other "
              "threads, and sleeps once its wait is long",
              parsing::switch_values,
              [](Settings& s, Text text) { return store(s.spin, parsing::parse_switch(text)); }},
    Parameter{"shared_cores", "auto", 5,
              "Whether collectives are planned for ranks that take turns on cores. auto says so if "
              "the node has more ranks than processors",
              "auto, 1 or 0",
              [](Settings& s, Text text) {
                  s.shared_cores = parsing::parse_switch(text);
                  return s.shared_cores || parsing::tidy(text) == "auto";
              }},
    Parameter{
        "collectives", "1", 4,
        "Whether vrdma runs the collective operations itself. With 0 they are left to Open "
        "MPI's components, or to hcoll or UCC. It must be the same on all ranks of a job",
        parsing::switch_values,
        [](Settings& s, Text text) { return store(s.collectives, parsing::parse_switch(text)); }},
    Parameter{"pipeline_depth", "4", 4,
              "Chunks in flight to or from one peer. 1 turns the overlap of copies and wire off",
              "a count from 1 to 64",
              [](Settings& s, Text text) { return store(s.depth, parse_size(text, 1, 64)); }},
    Parameter{"shm_cma", "1", 5,
              "Whether large host messages within a node are copied straight between processes "
              "(cross-memory attach). Where that is off or forbidden, they are staged",
              parsing::switch_values,
              [](Settings& s, Text text) { return store(s.shm_cma, parsing::parse_switch(text)); }},
    Parameter{"shm_ring_size", "auto", 5,
              "Size of the shared-memory ring from each rank to each other that it talks to. auto "
              "goes from 1M down to 4k as ranks on the node grow in number, and lets a busy one "
              "grow back to 64k. "
              "Ranks of other jobs get at most 64k. Longer messages lie in their sender's pool",
              "auto, or a power of two from 4k to 16M",
              [](Settings& s, Text text) {
                  return store_or_auto(s.shm_ring_size, text, 4 * kib, 16 * mib) &&
                         std::has_single_bit(s.shm_ring_size.value_or(1));
              }},
    Parameter{
        "shm_path", "auto", 5,
        "How pml/vrdma moves a long host message within a node: through shared memory in "
        "overlapped pieces, or by cross-memory attach. auto chooses by the size, the processor "
        "and trials",
        "auto, ring or cma", parse_shm_path},
    Parameter{"unmatched_limit", "auto", 4,
              "How much of a rank's memory one sender's unmatched messages may take under "
              "pml/vrdma. Past that, only their envelopes travel. auto goes from 4M down to 256k "
              "as the job grows",
              "auto, or a size from 4k to 1G",
              [](Settings& s, Text text) {
                  return store_or_auto(s.unmatched_limit, text, 4 * kib, kib * mib);
              }},
    Parameter{
        "cuda_copies", "1", 9,
        "Whether vrdma is Open MPI's accelerator: it tells device buffers from others, and makes "
        "Open MPI's own copies of them. Without that, a device buffer is an error except in a "
        "CUDA-aware Open MPI 5",
        parsing::switch_values,
        [](Settings& s, Text text) { return store(s.cuda_copies, parsing::parse_switch(text)); }},
    Parameter{
        "cuda_ipc", "1", 4,
        "Whether large messages between GPUs of one node are copied straight from one to "
        "the other (CUDA IPC). Where that is off or unavailable, they are staged",
        parsing::switch_values,
        [](Settings& s, Text text) { return store(s.cuda_ipc, parsing::parse_switch(text)); }},
    Parameter{
        "cuda_ipc_handles", "auto", 5,
        "How many of its peers' device allocations a rank keeps open between messages. auto is "
        "each until its owner frees it, up to 4096",
        "auto, or a count from 0 to 4096",
        [](Settings& s, Text text) { return store_or_auto(s.cuda_ipc_handles, text, 0, 4 * kib); }},
    Parameter{
        "cuda_default_stream", "1", 3,
        "Whether a device buffer waits for the work that the calling thread has put on its default "
        "stream. 0 is for programs that synchronise before each call to MPI",
        parsing::switch_values,
        [](Settings& s, Text text) {
            return store(s.cuda_default_stream, parsing::parse_switch(text));
        }},
    Parameter{
        "cuda_capturing_threads", "1", 4,
        "Whether a thread may begin to capture a CUDA graph on a blocking stream while another is "
        "in MPI. With 0, an idle default stream costs no round trip to the GPU at any thread "
        "level",
        parsing::switch_values,
        [](Settings& s, Text text) {
            return store(s.cuda_capturing_threads, parsing::parse_switch(text));
        }},
    Parameter{
        "cuda_kernel", "1", 4,
        "Whether a GPU kernel of vrdma's packs datatypes and does long reductions. Without it, the "
        "copy engine packs and the CPU reduces",
        parsing::switch_values,
        [](Settings& s, Text text) { return store(s.cuda_kernel, parsing::parse_switch(text)); }},
    Parameter{
        "cuda_gdrcopy", "1", 4,
        "Whether the CPU copies short device messages itself, where NVIDIA's gdrcopy is installed",
        parsing::switch_values,
        [](Settings& s, Text text) { return store(s.cuda_gdrcopy, parsing::parse_switch(text)); }},
    Parameter{
        "cuda_gdr_max_registered", "2G", 5,
        "The most device memory that a rank keeps registered for GPUDirect RDMA. What does not "
        "fit is staged",
        "a size from 1M up",
        [](Settings& s, Text text) {
            return store(s.cuda_gdr_max_registered, parse_size(text, mib, SIZE_MAX));
        }},
    Parameter{
        "cuda_gdr", "auto", 4,
        "Whether RDMA devices read and write device memory themselves (GPUDirect RDMA). auto uses "
        "the ports that are right and fast in a loopback trial with the GPU, and 1 all that are "
        "not seen to be wrong. Otherwise it is staged",
        "auto, 1 or 0",
        [](Settings& s, Text text) {
            const std::optional<bool> choice = parsing::parse_switch(text);
            s.cuda_gdr = choice.value_or(true);
            s.cuda_gdr_is_forced = choice.value_or(false);
            return choice || parsing::tidy(text) == "auto";
        }},
    Parameter{
        "cuda_gdr_across_bridges", "0", 5,
        "Whether GPUDirect RDMA also uses ports under another PCIe host bridge than the GPU's. "
        "On many hosts that is slow, or fails",
        parsing::switch_values,
        [](Settings& s, Text text) {
            return store(s.cuda_gdr_across_bridges, parsing::parse_switch(text));
        }},
    Parameter{"report", "0", 2,
              "Whether each rank prints at finalize where its time went, which paths its data "
              "took, and why any fast path was missed",
              parsing::switch_values,
              [](Settings& s, Text text) { return store(s.report, parsing::parse_switch(text)); }},
    Parameter{"report_signal", "none", 2,
              "A signal on which each rank gives its report, with what it waits for, and goes on",
              "none, USR1, USR2, QUIT or URG", parse_signal},
    Parameter{"report_stall", "0", 2,
              "Seconds in MPI with nothing sent or received, after which a rank gives its report",
              "seconds up to 1000000, a time such as 5m or 2h, or 0 for never",
              [](Settings& s, Text text) {
                  return store(s.report_stall, parsing::parse_seconds(text, 0, 1'000'000));
              }},
    Parameter{"report_dir", "", 2,
              "A folder in which each rank writes its report as JSON, for vrdma-report to merge",
              "a path, or empty for none",
              [](Settings& s, Text text) {
                  s.report_dir = parsing::unquote(text);
                  return true;
              }},
};

}  // namespace

std::span<const Parameter> parameters() {
    return table;
}

void Parameter::apply(Settings& settings, Text text) const {
    if (!parse(settings, text)) {
        throw BadParameter(name, std::string(text), allowed);
    }
}

Settings Settings::defaults() {
    Settings settings;
    for (const Parameter& parameter : table) {
        parameter.apply(settings, parameter.default_text);
    }
    return settings;
}

std::size_t Settings::bounce_slots() const noexcept {
    return std::clamp(64 * mib / chunk_size, depth, 8 * depth);
}

}  // namespace vrdma
