// cuda_reg inside Open MPI: its MCA parameters and its help texts.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda_reg/cuda_reg.hpp"

namespace cuda_reg {

/// Registers common_cuda_reg_NAME, and FRAMEWORK_COMPONENT_cuda_reg_NAME as its synonym:
/// `ompi_info --param` can show only the second.
void register_parameters(const char* framework, const char* component);

/// The options that the parameters ask for. Empty, with the message in `complaint`, if one is bad.
std::optional<Options> options_from_parameters(std::string& complaint);

/// A topic of a help file that is installed beside this library. Its first blank is filled with
/// this rank and host, and the others, all %s, with `values`.
std::string help_text(const char* file, const char* topic, const std::vector<std::string>& values);
/// Prints the same, once for each node, topic and subject.
/// It does not go through the launcher's own channel for help, which loses messages.
void show_help(const char* file, const char* topic, const std::string& subject,
               const std::vector<std::string>& values);

}  // namespace cuda_reg
