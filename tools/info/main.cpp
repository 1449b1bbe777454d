// vrdma-info: whether this host is ready for vrdma, and whether the links between hosts work.
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <span>

#include "config.h"
#include "info/host.hpp"
#include "info/links.hpp"

namespace vrdma::info {
namespace {

constexpr const char* usage = R"(Usage: vrdma-info [--json]
       mpirun --map-by ppr:1:node --mca btl vrdma vrdma-info --check [--json]
       vrdma-info --qualify [--output FILE] [--quick] [-- MPIRUN OPTION...]

Shows what vrdma finds on this host: Open MPI, RDMA ports, GPUs and limits. Each problem comes with
its fix, and the last line is the mpirun command to use. MCA parameters apply as they do to a job.

  --check     send verified data between every pair of nodes on every rail, and name each link
              that is broken, or slower than half of the median
  --qualify   try every path with verified data, compare vrdma with the other
              transports, and write a file for vrdma's developers. It starts its own jobs
  --output    that file (default vrdma-qualification.json). It has no host name or address
  --quick     try fewer sizes, for less long
  --json      print the same as JSON
  --help, --version

Exit status: 0 if all is well, 1 for problems that a job can live with, 2 for a bad command line,
3 if vrdma cannot be used or the check cannot be made.
)";

enum Status : int { ready, has_problems, bad_command_line, unusable };

Status show(const Findings& findings, bool json) {
    std::fputs((json ? as_json(findings) : as_text(findings)).c_str(), stdout);
    std::fflush(stdout);
    if (std::ranges::any_of(findings.problems, &Problem::fatal)) {
        return unusable;
    }
    return findings.problems.empty() ? ready : has_problems;
}

int inspect(bool json) {
    int threads = 0;
    MPI_T_init_thread(MPI_THREAD_SINGLE, &threads);
    const Status status = show(inspect_host(), json);
    MPI_T_finalize();
    return status;
}

/// Another program does it, which lies beside this one.
int qualify(char** arguments) {
    const std::string program =
        std::filesystem::read_symlink("/proc/self/exe").parent_path() / "vrdma-qualify";
    execv(program.c_str(), arguments);
    throw std::system_error(errno, std::generic_category(),
                            "--qualify needs python3 and " + program);
}

int check(bool json) {
    int threads = 0;
    int rank = 0;
    Status status = ready;
    MPI_Init(nullptr, nullptr);
    MPI_T_init_thread(MPI_THREAD_SINGLE, &threads);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    try {
        const Findings findings = check_links();
        status = rank == 0 ? show(findings, json) : ready;
    } catch (const Error& error) {
        return MPI_Abort(MPI_COMM_WORLD, show({{}, {problem_of(error)}, ""}, json));
    }
    MPI_T_finalize();
    MPI_Finalize();
    return status;
}

}  // namespace
}  // namespace vrdma::info

int main(int argc, char** argv) {
    using namespace vrdma::info;
    bool json = false;
    bool links = false;
    const bool qualifies = argc > 1 && argv[1] == std::string_view("--qualify");
    for (const std::string_view word : std::span(argv, qualifies ? 1 : argc).subspan(1)) {
        if (word == "--help" || word == "-h" || word == "--version") {
            std::fputs(word == "--version" ? "vrdma-info " PACKAGE_VERSION "\n" : usage, stdout);
            return ready;
        }
        if (word != "--json" && word != "--check") {
            std::fprintf(stderr, "vrdma-info: '%s' is no option; see --help\n", word.data());
            return bad_command_line;
        }
        (word == "--json" ? json : links) = true;
    }
    try {
        if (qualifies) {
            return qualify(argv + 1);
        }
        return links ? check(json) : inspect(json);
    } catch (const std::exception& error) {
        std::fprintf(stderr, "vrdma-info: %s\n", error.what());
        return unusable;
    }
}
