#include "info/links.hpp"

#include <mpi.h>
#include <unistd.h>

#include <algorithm>

#include "bench/buffer.hpp"
#include "info/host.hpp"
#include "info/probe.hpp"

namespace vrdma::info {
namespace {

constexpr std::size_t sample_size = std::size_t{1} << 20U;
// The first also connects. The best of them counts, as other traffic only ever slows one.
constexpr int reads = 4;

using Name = std::array<char, 128>;

Name to_name(const std::string& text) {
    Name name{};
    text.copy(name.data(), name.size() - 1);
    return name;
}

struct Node {
    Name host;
    std::size_t port_count;
    std::array<Name, max_rails> ports;
    std::array<Address, max_rails> addresses;

    /// As the plugin's would be, with all the ports together.
    [[nodiscard]] verbs::Address whole_address() const {
        verbs::Address address{0, 0, static_cast<std::uint32_t>(port_count), {}};
        for (std::size_t i = 0; i < port_count; ++i) {
            address.ports.at(i) = addresses.at(i).verbs.ports[0];
        }
        return address;
    }
    [[nodiscard]] std::string name(std::size_t port) const {
        return std::string(host.data()) + ' ' + ports.at(port).data();
    }
};

/// One direction of one route.
struct Link {
    Name from;
    Name to;
    Name trouble;
    std::int64_t megabytes_a_second;
};

class Checker {
  public:
    explicit Checker(MPI_Comm leaders) : leaders_(leaders) {
        int count = 0;
        MPI_Comm_rank(leaders, &me_);
        MPI_Comm_size(leaders, &count);
        Node mine{};
        gethostname(mine.host.data(), mine.host.size() - 1);
        const Settings settings = job_settings();
        for (const verbs::Port& port : verbs::survey_ports(settings, "").usable) {
            mine.addresses.at(mine.port_count) =
                probes_.emplace_back(id_of(me_, mine.port_count), settings, port.name)
                    .transport.lanes()
                    .address();
            mine.ports.at(mine.port_count++) = to_name(port.name);
        }
        nodes_.resize(count);
        MPI_Allgather(&mine, sizeof mine, MPI_BYTE, nodes_.data(), sizeof mine, MPI_BYTE, leaders);
    }

    /// Returns the links into this node. In each round, every node has at most one partner.
    std::vector<Link> run() {
        const int count = static_cast<int>(nodes_.size());
        for (int round = 0; round < count; ++round) {
            if (const int other = (round + count - me_) % count; other != me_) {
                check_pair(other);
            }
        }
        return links_;
    }

  private:
    void check_pair(int other) {
        const Node& mine = nodes_[me_];
        const Node& theirs = nodes_[other];
        const verbs::Address ours = mine.whole_address();
        const verbs::Address others = theirs.whole_address();
        std::vector<verbs::PortPair> routes;
        for (const verbs::PortPair pair :
             choose_pairs(ours, others, possible_pairs(ours, others), me_ < other)) {
            routes.push_back(pair);
        }
        if (me_ > other) {  // both go through them in one order
            std::ranges::sort(
                routes, {}, [](verbs::PortPair pair) { return std::pair(pair.theirs, pair.mine); });
        }
        if (routes.empty()) {
            links_.push_back({theirs.host, mine.host,
                              to_name("the two have no active ports on one network"), 0});
        }
        for (const verbs::PortPair route : routes) {
            Link link{to_name(theirs.name(route.theirs)), to_name(mine.name(route.mine)), {}, 0};
            Probe& probe = probes_[route.mine];
            check_route(probe,
                        *probe.transport.add_peer(id_of(other, route.theirs),
                                                  encode(theirs.addresses.at(route.theirs))),
                        other, link);
            links_.push_back(link);
        }
    }

    /// Each port is a peer of its own.
    static PeerId id_of(int node, std::size_t port) { return node * max_rails + port; }

    /// The two take turns, so that neither slows the other.
    void check_route(Probe& probe, Peer& peer, int other, Link& link) {
        struct Offer {
            std::uint64_t address;
            Handle handle;
        };
        outgoing_.fill(0, sample_size, me_);
        Memory& source =
            BtlFace(probe.transport)
                .register_memory(&peer, outgoing_.data(), sample_size, Access::remote_read);
        Memory& target =
            BtlFace(probe.transport)
                .register_memory(&peer, incoming_.data(), sample_size, Access::local_write);
        Offer offer{to_wire(source.base), source.handle};
        swap_with(other, offer, probe);
        for (const bool my_turn : {me_<other, me_> other}) {
            for (int i = 0; my_turn && i < reads && link.trouble[0] == '\0'; ++i) {
                incoming_.fill(0, sample_size, me_);
                const auto seconds = probe.read(peer, target, offer.address, offer.handle);
                if (!seconds || incoming_.check(0, sample_size, other)) {
                    link.trouble = to_name(seconds ? "the data arrived changed" : probe.trouble);
                } else {
                    link.megabytes_a_second = std::max<std::int64_t>(link.megabytes_a_second,
                                                                     sample_size / *seconds / 1e6);
                }
            }
            char over = 0;
            swap_with(other, over, probe);
        }
        BtlFace(probe.transport).deregister_memory(source);
        BtlFace(probe.transport).deregister_memory(target);
    }

    /// Memory that cannot be pinned is staged, for which its owner must go on working.
    template <typename T>
    void swap_with(int other, T& value, Probe& probe) {
        const T mine = value;
        std::array<MPI_Request, 2> requests{};
        MPI_Irecv(&value, sizeof value, MPI_BYTE, other, 0, leaders_, requests.data());
        MPI_Isend(&mine, sizeof mine, MPI_BYTE, other, 0, leaders_, &requests[1]);
        for (int done = 0; done == 0; probe.transport.progress()) {
            MPI_Testall(2, requests.data(), &done, MPI_STATUSES_IGNORE);
        }
    }

    MPI_Comm leaders_;
    int me_ = 0;
    bench::Buffer outgoing_{bench::Place::host, sample_size};
    bench::Buffer incoming_{bench::Place::host, sample_size};
    std::deque<Probe> probes_;
    std::vector<Node> nodes_;
    std::vector<Link> links_;
};

std::vector<Link> gather(const std::vector<Link>& mine, MPI_Comm leaders) {
    int me = 0;
    int nodes = 0;
    MPI_Comm_rank(leaders, &me);
    MPI_Comm_size(leaders, &nodes);
    std::vector<Link> all = mine;
    if (me != 0) {
        MPI_Send(mine.data(), static_cast<int>(mine.size() * sizeof(Link)), MPI_BYTE, 0, 1,
                 leaders);
    }
    for (int node = 1; me == 0 && node < nodes; ++node) {
        MPI_Status status;
        int bytes = 0;
        MPI_Probe(node, 1, leaders, &status);
        MPI_Get_count(&status, MPI_BYTE, &bytes);
        const std::size_t known = all.size();
        all.resize(known + bytes / sizeof(Link));
        MPI_Recv(&all[known], bytes, MPI_BYTE, node, 1, leaders, MPI_STATUS_IGNORE);
    }
    return all;
}

Findings judge(const std::vector<Link>& links) {
    std::vector<std::int64_t> rates;
    for (const Link& link : links) {
        if (link.trouble[0] == '\0') {
            rates.push_back(link.megabytes_a_second);
        }
    }
    std::ranges::sort(rates);
    const std::int64_t usual = rates.empty() ? 0 : rates[rates.size() / 2];

    Findings findings{{{"links", "Links", {}, "none"}}, {}, ""};
    if (links.empty()) {
        findings.problems.push_back({"all ranks are on one node, so there is no link to check",
                                     "start one on each: mpirun --map-by ppr:1:node", true});
    }
    for (const Link& link : links) {
        const std::string name = std::string(link.from.data()) + " to " + link.to.data();
        std::string state = "ok";
        if (link.trouble[0] != '\0') {
            state = "broken";
            findings.problems.push_back(
                {name + " is broken: " + link.trouble.data(),
                 "check the cables, switch ports, addresses and MTU at both ends"});
        } else if (2 * link.megabytes_a_second < usual) {
            state = "slow";
            findings.problems.push_back(
                {name + " is slow: " + std::to_string(link.megabytes_a_second) +
                     " MB/s, where the median is " + std::to_string(usual),
                 "check its ports' speed, width and error counters, and their PCIe slots"});
        }
        findings.sections[0].records.push_back(
            {{"name", name}, {"state", state}, {"megabytes_a_second", link.megabytes_a_second}});
    }
    return findings;
}

}  // namespace

Findings check_links() {
    MPI_Comm node = MPI_COMM_NULL;
    MPI_Comm leaders = MPI_COMM_NULL;
    int local_rank = 0;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &local_rank);
    MPI_Comm_split(MPI_COMM_WORLD, local_rank == 0 ? 0 : MPI_UNDEFINED, 0, &leaders);
    if (leaders == MPI_COMM_NULL) {
        return {};
    }
    Checker checker(leaders);
    const std::vector<Link> links = gather(checker.run(), leaders);
    MPI_Barrier(leaders);  // no port closes while another node still has use for it
    return judge(links);
}

}  // namespace vrdma::info
