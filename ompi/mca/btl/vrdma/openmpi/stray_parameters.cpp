#include "openmpi/stray_parameters.hpp"

#include <unistd.h>

#include <map>
#include <numeric>
#include <set>
#include <sstream>

#include "openmpi/messages.hpp"
#include "openmpi/other_btls.hpp"
#include "parsing/text.hpp"

namespace vrdma::mca {
namespace {

using Names = std::set<std::string>;

constexpr std::string_view ours = "btl_vrdma_";
constexpr std::string_view openib = "btl_openib_";

struct Line {
    std::string file;
    std::string name;
    std::string value;
};

/// Reads the parameter files again. Open MPI 5's mpirun hands their values to the ranks as
/// environment variables, which do not say where they came from.
std::vector<Line> lines_of_files() {
    const char* const* files = nullptr;
    mca_base_var_get_value(mca_base_var_find("opal", "mca", "base", "param_files"), &files, nullptr,
                           nullptr);
    std::string names = files != nullptr && *files != nullptr ? *files : "";
    // mpirun sets these two variables to keep the ranks from reading the files themselves.
    const char* home = std::getenv("HOME");
    if (std::getenv("OPAL_SYS_PARAMS_GIVEN") != nullptr) {
        names = std::string(opal_install_dirs.sysconfdir) + "/openmpi-mca-params.conf";
    }
    if (std::getenv("OPAL_USER_PARAMS_GIVEN") != nullptr && home != nullptr) {
        names = std::string(home) + "/.openmpi/mca-params.conf," + names;
    }
    std::istringstream list(names);
    std::vector<Line> found;
    opal_list_t lines;
    OBJ_CONSTRUCT(&lines, opal_list_t);  // NOLINT: Open MPI's macro
    for (std::string file; std::getline(list, file, ',');) {
        mca_base_parse_paramfile(file.c_str(), &lines);
        while (opal_list_item_t* item = opal_list_remove_first(&lines)) {
            const auto* line = reinterpret_cast<mca_base_var_file_value_t*>(item);
            found.push_back(
                {file, line->mbvfv_var, line->mbvfv_value != nullptr ? line->mbvfv_value : ""});
            OBJ_RELEASE(item);  // NOLINT
        }
    }
    OBJ_DESTRUCT(&lines);  // NOLINT
    return found;
}

/// The names of all parameters that are set on the command line, in the environment or in a
/// parameter file.
Names names_given() {
    Names names;
    constexpr std::string_view prefix = "OMPI_MCA_";
    for (char** entry = environ; *entry != nullptr; ++entry) {
        if (const std::string_view text = *entry; text.starts_with(prefix)) {
            names.emplace(text.substr(prefix.size(), text.find('=') - prefix.size()));
        }
    }
    for (const Line& line : lines_of_files()) {
        names.emplace(line.name);
    }
    return names;
}

Names names_known() {
    Names names;
    for (int index = 0; index < mca_base_var_get_count(); ++index) {
        const mca_base_var_t* variable = nullptr;
        if (mca_base_var_get(index, &variable) == OPAL_SUCCESS &&
            std::string_view(variable->mbv_full_name).starts_with(ours)) {
            names.emplace(variable->mbv_full_name);
        }
    }
    return names;
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
    std::vector<std::size_t> row(to.size() + 1);
    std::iota(row.begin(), row.end(), 0);
    for (const char letter : from) {
        std::size_t diagonal = row[0]++;
        for (std::size_t i = 0; i < to.size(); ++i) {
            const std::size_t replaced = diagonal + (letter == to[i] ? 0 : 1);
            diagonal = std::exchange(row[i + 1], std::min({replaced, row[i] + 1, row[i + 1] + 1}));
        }
    }
    return row.back();
}

/// The known parameter that is most like `name`. One with the same ending, such as pipeline_depth
/// for depth, counts as close as a small typing mistake.
std::string nearest(const std::string& name, const Names& known) {
    return std::ranges::min(known, {}, [&](const std::string& other) {
        const bool ends_alike = other.ends_with(name.substr(ours.size() - 1));
        return std::min(2 * edit_distance(name, other), ends_alike ? 3 : SIZE_MAX);
    });
}

/// The vrdma parameter that replaces one of openib's, or empty if there is none. docs/openib.md has
/// the same table.
std::string counterpart_of(const std::string& name, const Names& known) {
    const std::map<std::string, std::string> renamed{
        {"ib_service_level", "service_level"}, {"ib_timeout", "ack_timeout"},
        {"ib_retry_count", "retry_count"},     {"receive_queues", "receive_buffers"},
        {"want_cuda_gdr", "cuda_gdr"},         {"cuda_async_send", "pipeline_depth"},
        {"cuda_async_recv", "pipeline_depth"}, {"verbose", "report"}};
    const auto found = renamed.find(name);
    const std::string whole = std::string(ours) + (found != renamed.end() ? found->second : name);
    return known.contains(whole) ? whole : "";
}

}  // namespace

std::string origin_of_value_in(const std::string& complaint) {
    for (const Line& line : lines_of_files()) {
        if (complaint.find(' ' + line.name + '\n') != std::string::npos &&
            complaint.find('"' + line.value + '"') != std::string::npos) {
            return "That value is set in " + line.file + ".\n";
        }
    }
    return "";
}

void warn_of_stray_parameters() {
    if (OPAL_PROC_MY_NAME.vpid != 0 || !is_wanted()) {
        return;
    }
    const Names given = names_given();
    const Names known = names_known();
    std::ostringstream lines;
    for (const std::string& name : given) {
        const std::string plain = parsing::tidy(name);
        if ((plain.starts_with(ours) || plain.starts_with("pml_vrdma_")) && !known.contains(name)) {
            lines << "\n  " << name << " is no parameter. The nearest is "
                  << nearest("btl" + plain.substr(3), known) << '.';
        } else if (name.starts_with(openib) && !is_open("openib")) {
            const std::string counterpart = counterpart_of(name.substr(openib.size()), known);
            if (!counterpart.empty() && !given.contains(counterpart)) {
                lines << "\n  " << name << " is not read. Its counterpart is " << counterpart
                      << '.';
            }
        }
    }
    if (lines.tellp() > 0) {
        print(text_of({"stray-parameters", {lines.str()}}));
    }
}

}  // namespace vrdma::mca
