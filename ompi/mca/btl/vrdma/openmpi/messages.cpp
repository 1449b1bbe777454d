#include "openmpi/messages.hpp"

#include <unistd.h>

#include <cstdio>

#include "cuda_reg/mca.hpp"
#include "openmpi/modex.hpp"

namespace vrdma::mca {
namespace {

constexpr const char* help_file = "help-mpi-btl-vrdma.txt";
// Long enough for the launcher to end the other ranks once the node's first has spoken.
constexpr unsigned seconds_to_let_first_speak = 5;

std::vector<std::string> blanks_of(const Notice& notice) {
    std::vector<std::string> blanks = notice.values;
    if (notice.peer) {
        const opal_process_name_t name = name_of(*notice.peer);
        const bool same_job = name.jobid == OPAL_PROC_MY_NAME.jobid;
        blanks.insert(blanks.begin(),
                      (same_job ? "rank " + std::to_string(name.vpid) : peer_name(*notice.peer)) +
                          " on " + ompi::host_of(opal_proc_for_name(name)));
    }
    return blanks;
}

}  // namespace

std::string text_of(const Notice& notice) {
    return cuda_reg::help_text(help_file, notice.topic, blanks_of(notice));
}

Notice about(PeerId peer, Notice notice) {
    notice.peer = peer;
    return notice;
}

void warn(const Notice& notice) {
    // A notice about a port or a component starts with its name, and each of those gets its own.
    const std::string first = notice.values.empty() ? "" : notice.values.front();
    cuda_reg::show_help(help_file, notice.topic, first.substr(0, first.find(' ')),
                        blanks_of(notice));
}

void print(const std::string& text) {
    std::fputs(text.c_str(), stderr);
    std::fflush(nullptr);
}

void stop_job(const std::string& text) {
    // All ranks tend to have the same complaint, so only the first of each node prints at once.
    if (opal_process_info.my_local_rank != 0) {
        sleep(seconds_to_let_first_speak);
    }
    print(text);
    _exit(EXIT_FAILURE);
}

void log(const std::string& line) {
    opal_output_verbose(MCA_BASE_VERBOSE_COMPONENT, opal_btl_base_framework.framework_output,
                        "btl vrdma: %s", line.c_str());
}

}  // namespace vrdma::mca
