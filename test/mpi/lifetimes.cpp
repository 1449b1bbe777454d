// Programs that start, join or end MPI in their own way, which GoogleTest's main() cannot.
//
//   lifetimes barrier | alone | spawn | serve FILE CLIENTS | visit FILE CLIENT | sessions | survive
//             | unreachable | hang | hang-by CAUSE | hang-in-window | abort | signals
//
// Each prints "ok" and the messages that vrdma carried, or says what is wrong and aborts.
#include <dlfcn.h>
#include <mpi.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <thread>
#include <vector>

#include "bench/buffer.hpp"
#include "bench/variables.hpp"
#include "mpi/program.hpp"

namespace {

using vrdma::bench::Buffer;
using vrdma::bench::Place;
using vrdma::bench::read_variable;
using vrdma::test::rank_in;
using vrdma::test::require;
using Arguments = std::vector<std::string>;

constexpr std::size_t rounds = 5;

/// Each rank sends a short and a long message to each, from new pages at one address.
void exchange(MPI_Comm comm, int tag = 0) {
    int ranks = 0;
    MPI_Comm_size(comm, &ranks);
    const int rank = rank_in(comm);
    Buffer out(Place::host, 300'000);
    const Buffer in(Place::host, out.size());
    for (int step = 0; step < ranks; ++step) {
        for (const int size : {100, 300'000, 299'999}) {
            const int from = (rank + ranks - step) % ranks;
            madvise(out.data(), out.size(), MADV_DONTNEED);
            out.fill(0, size, rank + size);
            MPI_Sendrecv(out.data(), size, MPI_BYTE, (rank + step) % ranks, tag, in.data(), size,
                         MPI_BYTE, from, tag, comm, MPI_STATUS_IGNORE);
            require(!in.check(0, size, from + size), "every byte arrives");
        }
    }
}

void exchange_and_disconnect(MPI_Comm& other_job, bool second) {
    MPI_Comm both = MPI_COMM_NULL;
    MPI_Intercomm_merge(other_job, second ? 1 : 0, &both);
    exchange(both);
    MPI_Comm_free(&both);
    MPI_Comm_disconnect(&other_job);
}

/// Shared segments and queues of RDMA devices that this process has mapped.
int mappings() {
    int count = 0;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        count +=
            line.find("/SYSV") != std::string::npos || line.find("/uverbs") != std::string::npos
                ? 1
                : 0;
    }
    return count;
}

std::string messages() {
    return "shm " + std::string(read_variable("shm_messages") > 0 ? "used" : "unused") +
           ", verbs " + (read_variable("verbs_messages") > 0 ? "used" : "unused") + ", self " +
           (read_variable("self_messages") > 0 ? "used" : "unused");
}

void spawn(const Arguments& arguments) {
    MPI_Comm other_job = MPI_COMM_NULL;
    MPI_Comm_get_parent(&other_job);
    if (other_job != MPI_COMM_NULL) {
        exchange_and_disconnect(other_job, true);
        return;
    }
    std::array<char*, 2> mode{const_cast<char*>("spawn"), nullptr};
    MPI_Info where = MPI_INFO_NULL;
    MPI_Info_create(&where);
    const char* host = std::getenv("VRDMA_TEST_SPAWN_ON");
    if (host != nullptr) {
        MPI_Info_set(where, "host", host);
    }
    // On any BTL, 5.0.7 cannot reach a second job that it spawns on another node.
    for (int round = 0; round < (host != nullptr ? 1 : 3); ++round) {
        MPI_Comm_spawn(arguments[0].c_str(), mode.data(), 2, where, 0, MPI_COMM_WORLD, &other_job,
                       MPI_ERRCODES_IGNORE);
        exchange_and_disconnect(other_job, false);
    }
    MPI_Info_free(&where);
}

/// Each client is a job that connects several times, each through a port of its own: with one port,
/// 5.0.7 hangs on any BTL.
void serve(const Arguments& arguments) {
    std::vector<std::array<char, MPI_MAX_PORT_NAME>> ports(rounds * std::stoul(arguments.at(3)));
    std::string names;
    for (auto& port : ports) {
        MPI_Open_port(MPI_INFO_NULL, port.data());
        names += std::string(port.data()) + '\n';
    }
    std::ofstream(arguments.at(2)) << names;
    std::vector<int> held;
    for (std::size_t visit = 0; visit < ports.size(); ++visit) {
        MPI_Comm client = MPI_COMM_NULL;
        MPI_Comm_accept(ports[visit].data(), MPI_INFO_NULL, 0, MPI_COMM_WORLD, &client);
        // Dead queue pairs are kept for a second.
        for (const double until = MPI_Wtime() + 1.2; visit % rounds == 0 && MPI_Wtime() < until;
             usleep(1000)) {
            int found = 0;
            MPI_Iprobe(0, 1, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        }
        held.push_back(mappings());
        exchange_and_disconnect(client, false);
        MPI_Close_port(ports[visit].data());
    }
    require(held[1] > 0 && held.back() == held[1], "a server does not grow, but it went from " +
                                                       std::to_string(held[1]) + " mappings to " +
                                                       std::to_string(held.back()));
}

void visit(const Arguments& arguments) {
    std::ifstream file(arguments.at(2));
    const std::vector<std::string> ports(std::istream_iterator<std::string>(file), {});
    for (std::size_t round = 0; round < rounds; ++round) {
        MPI_Comm server = MPI_COMM_NULL;
        MPI_Comm_connect(ports.at(rounds * std::stoul(arguments.at(3)) + round).c_str(),
                         MPI_INFO_NULL, 0, MPI_COMM_WORLD, &server);
        exchange_and_disconnect(server, true);
    }
}

/// For ULFM. The last rank dies, and the others get an error from it and go on without it.
void survive(const Arguments& /*arguments*/) {
    int ranks = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const bool victim = rank_in(MPI_COMM_WORLD) == ranks - 1;
    MPI_Comm others = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, victim ? 1 : 0, 0, &others);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    exchange(MPI_COMM_WORLD);
    if (victim) {
        sleep(1);
        // A stopped process is dead only to its peers, so the launcher cannot be the one to tell.
        const pid_t me = getpid();
        if (fork() == 0) {
            sleep(10);
            _exit(kill(me, SIGKILL));
        }
        raise(SIGSTOP);
    }
    sleep(2);
    require(MPI_Ssend(nullptr, 0, MPI_BYTE, ranks - 1, 0, MPI_COMM_WORLD) != MPI_SUCCESS,
            "a send to the dead fails");
    exchange(others);
}

/// For two ranks with no lane between them.
void unreachable(const Arguments& /*arguments*/) {
    MPI_Comm world = MPI_COMM_WORLD;
    const int other = 1 - rank_in(world);
    MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
    require(MPI_Recv(nullptr, 0, MPI_BYTE, other, 0, world, MPI_STATUS_IGNORE) != MPI_SUCCESS,
            "a receive from it fails");
    require(MPI_Probe(other, 0, world, MPI_STATUS_IGNORE) != MPI_SUCCESS, "a probe of it fails");
    require(MPI_Send(nullptr, 0, MPI_BYTE, other, 0, world) != MPI_SUCCESS, "a send to it fails");
    require(MPI_Barrier(world) != MPI_SUCCESS, "a barrier with it fails");
    exchange(MPI_COMM_SELF);
}

void check_signals(const Arguments& /*arguments*/) {
    for (const int number : {SIGTERM, SIGUSR1, SIGUSR2}) {
        require(std::signal(number, SIG_DFL) == SIG_DFL, "no signal is caught");  // NOLINT
    }
}

/// For three ranks. The first two wait for ever on each other, and the last is outside MPI.
/// Rank 2 keeps a lock that rank 0 waits for, and rank 1 is in a collective by itself.
void hang_in_window(const Arguments& /*arguments*/) {
    int word = 0;
    MPI_Win window = MPI_WIN_NULL;
    MPI_Win_create(&word, sizeof word, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_set_name(window, "counter");
    const int rank = rank_in(MPI_COMM_WORLD);
    if (rank == 2) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
    } else if (rank == 1) {
        MPI_Win_fence(0, window);
    }
    std::puts("hanging");
    std::fflush(stdout);
    for (;;) {
        pause();
    }
}

/// For three ranks, of which the last two have a communicator with no name.
void hang_by(const Arguments& arguments) {
    const std::string& cause = arguments.at(2);
    const int rank = rank_in(MPI_COMM_WORLD);
    MPI_Comm pair = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank > 0 ? 1 : 0, 0, &pair);
    std::puts("hanging");
    std::fflush(stdout);
    int word = 0;
    if (cause == "cycle") {
        MPI_Ssend(&word, 1, MPI_INT, (rank + 1) % 3, 0, MPI_COMM_WORLD);
    } else if (cause == "tags" && rank == 1) {
        MPI_Ssend(&word, 1, MPI_INT, 1, 5, pair);
    } else if (cause == "tags" && rank == 2) {
        MPI_Probe(0, 7, pair, MPI_STATUS_IGNORE);
    } else if (cause == "collectives" && rank > 0) {
        rank == 1 ? MPI_Bcast(&word, 1, MPI_INT, 1, pair)
                  : MPI_Gather(MPI_IN_PLACE, 0, MPI_INT, &word, 1, MPI_INT, 1, pair);
    } else if (cause == "finalize" && rank > 0) {
        MPI_Recv(&word, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else if (cause == "sleep") {
        sleep(60);
        std::puts("it has run on");
        std::fflush(stdout);
    }
}

void hang(const Arguments& arguments) {
    MPI_Comm halo = MPI_COMM_NULL;
    MPI_Comm_dup(MPI_COMM_WORLD, &halo);
    MPI_Comm_set_name(halo, "<halo> \"x\"");
    exchange(halo);
    const Buffer buffer(Place::host, 5'000'000);
    if (rank_in(halo) == 0) {
        MPI_Send(buffer.data(), 4, MPI_BYTE, 1, 5, halo);
        MPI_Send(buffer.data(), 5'000'000, MPI_BYTE, 1, 6, halo);
    } else if (rank_in(halo) == 1) {
        MPI_Recv(buffer.data(), 80, MPI_BYTE, 2, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else if (arguments[1] == "abort") {
        sleep(1);
        MPI_Abort(MPI_COMM_WORLD, 7);
    }
    std::puts("hanging");
    std::fflush(stdout);
    for (;;) {
        pause();
    }
}

#if OMPI_MAJOR_VERSION >= 5
template <typename... Parameters>
void call_pmix(const char* name, Parameters... parameters) {
    const auto function = reinterpret_cast<int (*)(Parameters...)>(dlsym(RTLD_DEFAULT, name));
    require(function(parameters...) == 0, std::string(name) + " succeeds");
}

void exchange_in(MPI_Session session, bool threads) {
    MPI_Comm comm = vrdma::test::world_of(session);
    exchange(comm);
    if (threads) {
        const std::jthread other(exchange, comm, 1);
        exchange(comm);
    }
    MPI_Comm_free(&comm);
}

/// The last of them asks for threads. Open MPI cannot make a communicator in a singleton's session.
void open_sessions() {
    const bool launched = std::getenv("PMIX_RANK") != nullptr;
    for (const char* level : {"MPI_THREAD_SINGLE", "MPI_THREAD_SINGLE", "MPI_THREAD_MULTIPLE"}) {
        MPI_Info info = MPI_INFO_NULL;
        MPI_Session session = MPI_SESSION_NULL;
        MPI_Info_create(&info);
        MPI_Info_set(info, "thread_level", level);
        MPI_Session_init(info, MPI_ERRORS_ARE_FATAL, &session);
        MPI_Info_free(&info);
        if (launched) {
            // A second reference keeps the rank connected when the session closes. PMIx's server
            // can leave a rank that disconnects out of the next fence, and then the job hangs.
            call_pmix("PMIx_Init", nullptr, nullptr, std::size_t{0});
            exchange_in(session, std::string_view(level).ends_with("MULTIPLE"));
        }
        require(mappings() > 0, "vrdma is open");
        MPI_Session_finalize(&session);
        require(mappings() == 0, "a closed session leaves nothing mapped");
    }
    if (launched) {
        call_pmix("PMIx_Finalize", nullptr, std::size_t{0});
    }
}
#else
void open_sessions() {
    require(false, "this Open MPI has sessions");
}
#endif

}  // namespace

int main(int argc, char** argv) {
    const Arguments arguments(argv, argv + argc);
    if (arguments.at(1) == "sessions") {
        open_sessions();
        std::puts("ok");
        return 0;
    }
    const std::map<std::string, std::function<void(const Arguments&)>> programs{
        {"barrier", [](const Arguments&) { MPI_Barrier(MPI_COMM_WORLD); }},
        {"alone", [](const Arguments&) { exchange(MPI_COMM_WORLD); }},
        {"spawn", spawn},
        {"serve", serve},
        {"visit", visit},
        {"signals", check_signals},
        {"hang", hang},
        {"hang-by", hang_by},
        {"hang-in-window", hang_in_window},
        {"abort", hang},
        {"survive", survive},
        {"unreachable", unreachable}};
    int level = 0;
    MPI_Init(&argc, &argv);
    MPI_T_init_thread(MPI_THREAD_SINGLE, &level);
    programs.at(arguments[1])(arguments);
    std::printf("ok: %s\n", messages().c_str());
    std::fflush(stdout);
    MPI_T_finalize();
    MPI_Finalize();
}
