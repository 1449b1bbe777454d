// The calls that the stand-in leaves to the real libibverbs, for a build that has none.
#include <infiniband/verbs.h>

#include <cerrno>

#undef ibv_query_port

int ibv_fork_init() {
    return 0;
}

/// The header's inline function calls this only for a provider with no query of its own.
int ibv_query_port(ibv_context* /*context*/, uint8_t /*port_num*/,
                   _compat_ibv_port_attr* /*port_attr*/) {
    return EOPNOTSUPP;
}

const char* ibv_port_state_str(ibv_port_state port_state) {
    return port_state == IBV_PORT_DOWN ? "down" : "another state";
}

const char* ibv_wc_status_str(ibv_wc_status status) {
    return status == IBV_WC_REM_ACCESS_ERR ? "remote access error" : "another status";
}
