#include "cuda_reg/mca.hpp"

#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "cuda_reg/opal.hpp"
#include "parsing/text.hpp"

extern "C" {
#include "opal/mca/base/mca_base_var.h"
#include "opal/util/proc.h"
}

// A program that uses only the public header links without Open MPI.
#pragma weak mca_base_var_register
#pragma weak mca_base_var_register_synonym
#pragma weak opal_proc_local_get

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

/// The lines of one topic of a help file beside this library. Empty if there is no such file.
/// Open MPI's own reader is of no use, as 6.0 knows only the texts that were compiled into it.
std::string read_topic(const char* file, const std::string& topic) {
    Dl_info library{};
    dladdr(&switches, &library);
    std::ifstream lines(std::filesystem::path(library.dli_fname).replace_filename(file));
    std::string text;
    bool is_inside = false;
    for (std::string line; std::getline(lines, line);) {
        if (line.starts_with('[')) {
            is_inside = line == '[' + topic + ']';
        } else if (is_inside && !line.starts_with('#')) {
            text += line + '\n';
        }
    }
    return text;
}

std::string this_process() {
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    const opal_vpid_t rank = opal_proc_local_get()->proc_name.vpid;
    return (rank < OPAL_VPID_MAX ? "rank " + std::to_string(rank) + " on " : "") + host.data();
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
    std::string text = read_topic(file, topic);
    if (text.empty()) {
        text = std::string("The help file ") + file +
               " is missing: install vrdma again.\n%s: " + topic;
        for (std::size_t i = 0; i < values.size(); ++i) {
            text += ": %s";
        }
        text += '\n';
    }
    std::size_t next = 0;
    for (std::size_t at = 0; (at = text.find("%s", at)) != std::string::npos; ++next) {
        const std::string value =
            next == 0 ? this_process() : (next <= values.size() ? values[next - 1] : "");
        text.replace(at, 2, value);
        at += value.size();
    }
    const std::string rule = std::string(74, '-') + '\n';
    return rule + text + rule;
}

void show_help(const char* file, const char* topic, const std::string& subject,
               const std::vector<std::string>& values) {
    if (is_first_on_node(topic + (' ' + subject))) {
        std::fputs(help_text(file, topic, values).c_str(), stderr);
        std::fflush(stderr);
    }
}

}  // namespace cuda_reg
