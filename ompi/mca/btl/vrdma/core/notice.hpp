// Something to tell the user: a topic of help-mpi-btl-vrdma.txt and the values for its blanks.
#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <vector>

namespace vrdma {

struct Notice {
    const char* topic;
    std::vector<std::string> values;
    std::optional<std::uint64_t> peer{};  // whom it is about; it fills the first blank
};

/// What set-up throws. The data path throws nothing.
class Error : public std::exception {
  public:
    explicit Error(Notice notice) : notice_(std::move(notice)) {}
    [[nodiscard]] const char* what() const noexcept override { return notice_.topic; }
    [[nodiscard]] const Notice& notice() const noexcept { return notice_; }

  private:
    Notice notice_;
};

/// The user asked for something that cannot be. Unlike a lane that fails, it always stops the job.
class BadParameter : public Error {
  public:
    BadParameter(const std::string& name, const std::string& value, const std::string& allowed)
        : Error({"bad-parameter", {"btl_vrdma_" + name, value, allowed}}) {}
};

}  // namespace vrdma
