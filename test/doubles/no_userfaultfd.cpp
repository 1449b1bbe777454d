// To be preloaded. The process is refused a userfaultfd, as it is in a container.
#include <cstdlib>

#include "doubles/forbid.hpp"

namespace {

[[gnu::constructor]] void forbid_userfaultfd() {
    if (!vrdma::test::forbid(SYS_userfaultfd)) {
        std::abort();
    }
}

}  // namespace
