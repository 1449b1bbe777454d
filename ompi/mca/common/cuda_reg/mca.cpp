#include "cuda_reg/mca.hpp"

#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "cuda_reg/opal.hpp"
#include "parsing/text.hpp"

extern "C" {
#include "opal/mca/base/mca_base_var.h"
#include "opal/util/proc.h"
#include "opal/util/show_help.h"
}

// A program that uses only the public header links without Open MPI.
#pragma weak mca_base_var_register
#pragma weak mca_base_var_register_synonym
#pragma weak opal_proc_local_get
#pragma weak opal_show_help_add_dir
#pragma weak opal_show_help_string

namespace cuda_reg {
namespace {

constexpr const char* help_file = "help-mpi-common-cuda-reg.txt";

struct Switch {
    const char* name;
    const char* help;
    char* text;
    std::string synonym;
};

std::array switches{
    Switch{"enable",
           "Whether bounce buffers, receive buffers, send fragments and shared memory are "
           "registered with CUDA. Without it, copies to and from a GPU are slower and block",
           nullptr, ""},
    Switch{"warn", "Whether to warn, once, when CUDA refuses to register memory", nullptr, ""},
};

/// Elects one rank of the job on this node for each subject, by binding an abstract socket. The
/// winner holds its name until it exits.
bool is_first_on_node(const std::string& subject) {
    const char* job = std::getenv("PMIX_NAMESPACE");
    const std::string whose = job != nullptr ? job : std::to_string(getpid());
    sockaddr_un name{AF_UNIX, {}};
    std::snprintf(&name.sun_path[1], sizeof name.sun_path - 1, "vrdma %zx",
                  std::hash<std::string>{}(whose + ' ' + subject));
    const int holder = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const bool is_taken =
        bind(holder, reinterpret_cast<const sockaddr*>(&name), sizeof name) != 0 &&
        errno == EADDRINUSE;
    if (is_taken) {
        close(holder);
    }
    return !is_taken;
}

/// The caller frees it. Open MPI is given as many blanks as any topic has.
char* fill_blanks(const char* file, const char* topic, const std::vector<std::string>& values) {
    // Open MPI forgets such folders when it finalizes, and an MPI Session may start it again.
    Dl_info library{};
    if (dladdr(&switches, &library) != 0) {
        opal_show_help_add_dir(std::filesystem::path(library.dli_fname).parent_path().c_str());
    }
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    const opal_vpid_t rank = opal_proc_local_get()->proc_name.vpid;
    const std::string me =
        (rank < OPAL_VPID_MAX ? "rank " + std::to_string(rank) + " on " : "") + host.data();
    const auto blank = [&](std::size_t i) { return i < values.size() ? values[i].c_str() : ""; };
    return opal_show_help_string(file, topic, 1, me.c_str(), blank(0), blank(1), blank(2), blank(3),
                                 blank(4));
}

}  // namespace

void register_parameters(const char* framework, const char* component) {
    for (Switch& entry : switches) {
        // As text, since Open MPI's own parser lets bad values through.
        entry.text = const_cast<char*>("1");
        const std::string help = std::string(entry.help) + ". Allowed: " + parsing::switch_values;
        const int index =
            mca_base_var_register("opal", "common", "cuda_reg", entry.name, help.c_str(),
                                  MCA_BASE_VAR_TYPE_STRING, nullptr, 0, mca_base_var_flag_t{},
                                  OPAL_INFO_LVL_4, MCA_BASE_VAR_SCOPE_READONLY, &entry.text);
        const std::string synonym = std::string("cuda_reg_") + entry.name;
        mca_base_var_register_synonym(index, "opal", framework, component, synonym.c_str(),
                                      mca_base_var_syn_flag_t{});
        entry.synonym = std::string(framework) + '_' + component + '_' + synonym;
    }
}

std::optional<Options> options_from_parameters(std::string& complaint) {
    std::vector<bool> values;
    for (const Switch& entry : switches) {
        const std::string text = entry.text != nullptr ? entry.text : "";
        const std::optional<bool> value = parsing::parse_switch(text);
        if (!value) {
            complaint = help_text(help_file, "bad-parameter",
                                  {entry.synonym, entry.name, text, parsing::switch_values});
            return std::nullopt;
        }
        values.push_back(*value);
    }
    Options options;
    options.register_with_cuda = values[0];
    if (values[1]) {
        options.warn = [](const std::string& cause) {
            show_help(help_file, "not-pinned", "", {cause});
        };
    }
    return options;
}

std::string help_text(const char* file, const char* topic, const std::vector<std::string>& values) {
    const std::unique_ptr<char, decltype(&std::free)> text(fill_blanks(file, topic, values),
                                                           &std::free);
    if (text) {
        return text.get();
    }
    std::string bare = topic;  // the file is missing, which Open MPI has just said
    for (const std::string& value : values) {
        bare += ": " + value;
    }
    return bare + '\n';
}

void show_help(const char* file, const char* topic, const std::string& subject,
               const std::vector<std::string>& values) {
    if (is_first_on_node(topic + (' ' + subject))) {
        std::fputs(help_text(file, topic, values).c_str(), stderr);
        std::fflush(stderr);
    }
}

}  // namespace cuda_reg
