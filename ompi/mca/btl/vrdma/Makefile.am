# All that lies below mca/, so that the unit tests can link it.
noinst_LTLIBRARIES += libvrdma.la
libvrdma_la_CXXFLAGS = $(AM_CXXFLAGS) -fvisibility=hidden
libvrdma_la_SOURCES = \
    %D%/core/clock.hpp \
    %D%/core/copy.hpp \
    %D%/core/counters.hpp \
    %D%/core/lane.hpp \
    %D%/core/lock.hpp \
    %D%/core/mappings.cpp \
    %D%/core/mappings.hpp \
    %D%/core/memory.cpp \
    %D%/core/memory.hpp \
    %D%/core/notice.hpp \
    %D%/core/outbox.cpp \
    %D%/core/outbox.hpp \
    %D%/core/queue.hpp \
    %D%/core/registration_cache.cpp \
    %D%/core/registration_cache.hpp \
    %D%/core/ring.hpp \
    %D%/core/settings.cpp \
    %D%/core/settings.hpp \
    %D%/core/sized_pools.hpp \
    %D%/core/wire.hpp \
    %D%/device/blocks.hpp \
    %D%/device/executor.cpp \
    %D%/device/executor.hpp \
    %D%/device/gdr_cache.cpp \
    %D%/device/gdr_cache.hpp \
    %D%/device/grants.cpp \
    %D%/device/grants.hpp \
    %D%/device/ipc_cache.cpp \
    %D%/device/ipc_cache.hpp \
    %D%/device/messages.hpp \
    %D%/device/pipeline.cpp \
    %D%/device/pipeline.hpp \
    %D%/device/shortcuts.cpp \
    %D%/device/shortcuts.hpp \
    %D%/device/sink.cpp \
    %D%/device/sink.hpp \
    %D%/device/source.cpp \
    %D%/device/source.hpp \
    %D%/device/staging.cpp \
    %D%/device/staging.hpp \
    %D%/engine/card.hpp \
    %D%/engine/host.hpp \
    %D%/engine/lanes.cpp \
    %D%/engine/lanes.hpp \
    %D%/engine/protocol.hpp \
    %D%/engine/report.cpp \
    %D%/engine/report.hpp \
    %D%/engine/transport.cpp \
    %D%/engine/transport.hpp \
    %D%/matching/channel.cpp \
    %D%/matching/channel.hpp \
    %D%/matching/context.hpp \
    %D%/matching/contexts.hpp \
    %D%/matching/credits.cpp \
    %D%/matching/credits.hpp \
    %D%/matching/endpoint.hpp \
    %D%/matching/list.hpp \
    %D%/matching/matcher.cpp \
    %D%/matching/matcher.hpp \
    %D%/matching/messages.hpp \
    %D%/matching/path_chooser.cpp \
    %D%/matching/path_chooser.hpp \
    %D%/matching/queues.cpp \
    %D%/matching/queues.hpp \
    %D%/matching/receiver.cpp \
    %D%/matching/receiver.hpp \
    %D%/matching/rendezvous.cpp \
    %D%/matching/rendezvous.hpp \
    %D%/matching/request.hpp \
    %D%/matching/sender.cpp \
    %D%/matching/sender.hpp \
    %D%/matching/table.hpp \
    %D%/self/self_lane.cpp \
    %D%/self/self_lane.hpp \
    %D%/shm/cma.cpp \
    %D%/shm/cma.hpp \
    %D%/shm/cross_copy.cpp \
    %D%/shm/cross_copy.hpp \
    %D%/shm/neighbour.hpp \
    %D%/shm/segment.cpp \
    %D%/shm/segment.hpp \
    %D%/shm/shm_lane.cpp \
    %D%/shm/shm_lane.hpp \
    %D%/verbs/address.cpp \
    %D%/verbs/address.hpp \
    %D%/verbs/affinity.cpp \
    %D%/verbs/affinity.hpp \
    %D%/verbs/budget.cpp \
    %D%/verbs/budget.hpp \
    %D%/verbs/connection.cpp \
    %D%/verbs/connection.hpp \
    %D%/verbs/connector.cpp \
    %D%/verbs/connector.hpp \
    %D%/verbs/datagram_port.cpp \
    %D%/verbs/datagram_port.hpp \
    %D%/verbs/failover.cpp \
    %D%/verbs/gid.cpp \
    %D%/verbs/gid.hpp \
    %D%/verbs/handles.hpp \
    %D%/verbs/handshake.cpp \
    %D%/verbs/handshake.hpp \
    %D%/verbs/message_queue.cpp \
    %D%/verbs/message_queue.hpp \
    %D%/verbs/paths.cpp \
    %D%/verbs/paths.hpp \
    %D%/verbs/ports.cpp \
    %D%/verbs/ports.hpp \
    %D%/verbs/rail.cpp \
    %D%/verbs/rail.hpp \
    %D%/verbs/rdma_queue.cpp \
    %D%/verbs/rdma_queue.hpp \
    %D%/verbs/receive_queue.cpp \
    %D%/verbs/receive_queue.hpp \
    %D%/verbs/remote.hpp \
    %D%/verbs/upkeep.cpp \
    %D%/verbs/verbs_lane.cpp \
    %D%/verbs/verbs_lane.hpp \
    %D%/verbs/work.hpp

component_LTLIBRARIES += mca_btl_vrdma.la
mca_btl_vrdma_la_CPPFLAGS = $(AM_CPPFLAGS) $(OMPI_CPPFLAGS)
mca_btl_vrdma_la_CXXFLAGS = $(AM_CXXFLAGS) -fvisibility=hidden
mca_btl_vrdma_la_LDFLAGS = -module -avoid-version -Wl,-rpath,'$$ORIGIN' $(OPAL_LDFLAGS) $(LIBMPI_LDFLAGS) \
    -Wl,-z,nodelete -Wl,-Bsymbolic -Wl,--version-script=$(srcdir)/%D%/exports.map
mca_btl_vrdma_la_LIBADD = libvrdma.la libmca_common_cuda_reg.la -libverbs
mca_btl_vrdma_la_SOURCES = \
    %D%/mca/component.cpp \
    %D%/mca/component.hpp \
    %D%/mca/device_copies.cpp \
    %D%/mca/device_copies.hpp \
    %D%/mca/layout.cpp \
    %D%/mca/layout.hpp \
    %D%/mca/memory_hooks.cpp \
    %D%/mca/memory_hooks.hpp \
    %D%/mca/messages.cpp \
    %D%/mca/messages.hpp \
    %D%/mca/modex.cpp \
    %D%/mca/modex.hpp \
    %D%/mca/module.cpp \
    %D%/mca/module.hpp \
    %D%/mca/ompi.hpp \
    %D%/mca/other_btls.cpp \
    %D%/mca/other_btls.hpp \
    %D%/mca/parameters.cpp \
    %D%/mca/parameters.hpp \
    %D%/mca/rdma.cpp \
    %D%/mca/read_ahead.cpp \
    %D%/mca/read_ahead.hpp \
    %D%/mca/relock.hpp \
    %D%/mca/send.cpp \
    %D%/mca/trace.cpp \
    %D%/mca/trace.hpp \
    %D%/mca/variables.cpp \
    %D%/mca/variables.hpp
dist_component_DATA += %D%/help-mpi-btl-vrdma.txt
EXTRA_DIST += %D%/exports.map
