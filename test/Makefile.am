# `make check` builds the test programs; test/run runs them.
check_PROGRAMS =
check_LTLIBRARIES =
EXTRA_DIST += %D%/run %D%/lib.sh %D%/bench %D%/doubles/examples %D%/doubles/libibverbs/rest.cpp \
    %D%/fuzz/coverage.txt %D%/gpu %D%/jobs %D%/races.supp %D%/reports-1 %D%/reports-2 %D%/enlarge-reports.py %D%/slurm %D%/suites %D%/vm

# The files of a unity are EXTRA sources, which go into the tarball whatever configure has found.
if HAVE_GTEST
check_PROGRAMS += %D%/mpi-tests
%C%_mpi_tests_CPPFLAGS = $(AM_CPPFLAGS) $(MPI_CPPFLAGS)
%C%_mpi_tests_LDFLAGS = -no-install $(OMPI_LDFLAGS)
%C%_mpi_tests_LDADD = libbuffer.la libvrdma-stream.la -lgtest $(MPI_LIBS)
nodist_%C%_mpi_tests_SOURCES = unity/mpi_tests.cpp
EXTRA_%C%_mpi_tests_SOURCES = $(mpi_tests_files)
mpi_tests_files = \
    %D%/mpi/accesses_test.cpp \
    %D%/mpi/background_test.cpp \
    %D%/mpi/collective_edges_test.cpp \
    %D%/mpi/collectives_test.cpp \
    %D%/mpi/epochs_test.cpp \
    %D%/mpi/fabric_test.cpp \
    %D%/mpi/flow_test.cpp \
    %D%/mpi/host_test.cpp \
    %D%/mpi/job.cpp \
    %D%/mpi/job.hpp \
    %D%/mpi/main.cpp \
    %D%/mpi/mapped_test.cpp \
    %D%/mpi/matching_test.cpp \
    %D%/mpi/memory_test.cpp \
    %D%/mpi/revoke_test.cpp \
    %D%/mpi/threads_test.cpp \
    %D%/mpi/waits_test.cpp \
    %D%/mpi/window.hpp \
    %D%/mpi/window_test.cpp

# For those to open and close.
check_LTLIBRARIES += %D%/doubles/libtable.la
%C%_doubles_libtable_la_LDFLAGS = -rpath /nowhere -avoid-version
%C%_doubles_libtable_la_SOURCES = %D%/doubles/table_library.cpp
EXTRA_%C%_mpi_tests_DEPENDENCIES = %D%/doubles/libtable.la

check_LTLIBRARIES += %D%/doubles/libpadded-heap.la
%C%_doubles_libpadded_heap_la_LDFLAGS = -rpath /nowhere -avoid-version
%C%_doubles_libpadded_heap_la_SOURCES = %D%/doubles/padded_heap.cpp

check_LTLIBRARIES += %D%/doubles/libbusy-control-thread.la
%C%_doubles_libbusy_control_thread_la_LDFLAGS = -rpath /nowhere -avoid-version
%C%_doubles_libbusy_control_thread_la_SOURCES = %D%/doubles/busy_control_thread.cpp

check_LTLIBRARIES += %D%/doubles/libno-userfaultfd.la
%C%_doubles_libno_userfaultfd_la_LDFLAGS = -rpath /nowhere -avoid-version
%C%_doubles_libno_userfaultfd_la_SOURCES = %D%/doubles/no_userfaultfd.cpp

# Programs that start or end MPI in their own way.
check_PROGRAMS += %D%/lifetimes
%C%_lifetimes_CPPFLAGS = $(AM_CPPFLAGS) $(MPI_CPPFLAGS)
%C%_lifetimes_LDFLAGS = -no-install $(OMPI_LDFLAGS)
%C%_lifetimes_LDADD = libbuffer.la $(MPI_LIBS)
%C%_lifetimes_SOURCES = %D%/mpi/lifetimes.cpp %D%/mpi/program.hpp

check_PROGRAMS += %D%/mishaps
%C%_mishaps_CPPFLAGS = $(%C%_lifetimes_CPPFLAGS)
%C%_mishaps_LDFLAGS = $(%C%_lifetimes_LDFLAGS)
%C%_mishaps_LDADD = $(%C%_lifetimes_LDADD)
%C%_mishaps_SOURCES = %D%/mpi/mishaps.cpp

check_PROGRAMS += %D%/troubles
%C%_troubles_CPPFLAGS = $(%C%_lifetimes_CPPFLAGS)
%C%_troubles_LDFLAGS = $(%C%_lifetimes_LDFLAGS)
%C%_troubles_LDADD = $(MPI_LIBS)
%C%_troubles_SOURCES = %D%/mpi/troubles.cpp

if HAVE_CUDA
# The stand-in libcuda.so.1. It is never installed; -rpath only makes libtool build it shared.
check_LTLIBRARIES += %D%/doubles/libcuda.la
%C%_doubles_libcuda_la_CPPFLAGS = $(AM_CPPFLAGS) $(CUDA_CPPFLAGS)
%C%_doubles_libcuda_la_LDFLAGS = -rpath /nowhere -version-info 1:0:0
nodist_%C%_doubles_libcuda_la_SOURCES = unity/driver_standin.cpp
EXTRA_%C%_doubles_libcuda_la_SOURCES = $(driver_standin_files)
driver_standin_files = \
    %D%/doubles/libcuda/contexts.cpp \
    %D%/doubles/libcuda/for_ucx.cpp \
    %D%/doubles/libcuda/kernels.cpp \
    %D%/doubles/libcuda/machine.cpp \
    %D%/doubles/libcuda/machine.hpp \
    %D%/doubles/libcuda/mappings.cpp \
    %D%/doubles/libcuda/memory.cpp \
    %D%/doubles/libcuda/pools.cpp \
    %D%/doubles/libcuda/sharing.cpp \
    %D%/doubles/libcuda/standin.hpp \
    %D%/doubles/libcuda/streams.cpp

check_LTLIBRARIES += %D%/doubles/libnvidia-ml.la
%C%_doubles_libnvidia_ml_la_LDFLAGS = -rpath /nowhere -version-info 1:0:0
%C%_doubles_libnvidia_ml_la_SOURCES = %D%/doubles/nvml.cpp

check_LTLIBRARIES += %D%/doubles/gdrcopy/libgdrapi.la
%C%_doubles_gdrcopy_libgdrapi_la_LDFLAGS = -rpath /nowhere -version-info 2:0:0
%C%_doubles_gdrcopy_libgdrapi_la_LIBADD = %D%/doubles/libcuda.la
%C%_doubles_gdrcopy_libgdrapi_la_SOURCES = %D%/doubles/gdrcopy/gdrapi.cpp

# For the GPU bundle, which times enqueued calls with it.
check_PROGRAMS += %D%/gpu-steps
%C%_gpu_steps_CPPFLAGS = $(%C%_lifetimes_CPPFLAGS)
%C%_gpu_steps_LDFLAGS = $(%C%_lifetimes_LDFLAGS)
%C%_gpu_steps_LDADD = libvrdma-stream.la $(%C%_lifetimes_LDADD)
%C%_gpu_steps_SOURCES = %D%/gpu/steps.cpp

# To be preloaded, for GPUDirect RDMA between that and Soft-RoCE.
check_LTLIBRARIES += %D%/doubles/libgpudirect.la
%C%_doubles_libgpudirect_la_CPPFLAGS = $(AM_CPPFLAGS)
%C%_doubles_libgpudirect_la_LDFLAGS = -rpath /nowhere -Wl,--no-as-needed,-libverbs
%C%_doubles_libgpudirect_la_SOURCES = %D%/doubles/gpudirect.cpp

%C%_mpi_tests_CPPFLAGS += $(CUDA_CPPFLAGS)
mpi_tests_files += \
    %D%/mpi/allocators_test.cpp \
    %D%/mpi/contexts_test.cpp \
    %D%/mpi/device_calls_test.cpp \
    %D%/mpi/device_test.cpp \
    %D%/mpi/driver_calls_test.cpp \
    %D%/mpi/enqueue_test.cpp \
    %D%/mpi/gpu.hpp \
    %D%/mpi/kernel_test.cpp \
    %D%/mpi/reductions_test.cpp \
    %D%/mpi/direct_test.cpp \
    %D%/mpi/streams_test.cpp \
    %D%/mpi/strided_test.cpp

# The stand-in for libibverbs. A program that is linked to it first gets it in place of the real one.
check_LTLIBRARIES += %D%/doubles/libfabric-standin.la
%C%_doubles_libfabric_standin_la_LDFLAGS = -rpath /nowhere
nodist_%C%_doubles_libfabric_standin_la_SOURCES = unity/fabric_standin.cpp
EXTRA_%C%_doubles_libfabric_standin_la_SOURCES = $(fabric_standin_files)
fabric_standin_files = \
    %D%/doubles/libibverbs/costs.cpp \
    %D%/doubles/libibverbs/devices.cpp \
    %D%/doubles/libibverbs/fabric.hpp \
    %D%/doubles/libibverbs/model.hpp \
    %D%/doubles/libibverbs/objects.cpp \
    %D%/doubles/libibverbs/profiles.cpp \
    %D%/doubles/libibverbs/wire.cpp

UNIT_LIBS = libvrdma.la libcuda_reg.la libbuffer.la %D%/doubles/libcuda.la -lgtest
ranks_files = %D%/unit/rank.cpp %D%/unit/rank.hpp %D%/unit/world.cpp %D%/unit/world.hpp

# In two halves, for two cores.
check_PROGRAMS += %D%/unit-tests
%C%_unit_tests_LDFLAGS = -no-install
%C%_unit_tests_LDADD = -lgtest_main $(UNIT_LIBS)
nodist_%C%_unit_tests_SOURCES = unity/ranks.cpp unity/unit_tests.cpp unity/protocol_tests.cpp
EXTRA_%C%_unit_tests_SOURCES = $(ranks_files) $(unit_tests_files) $(protocol_tests_files)
unit_tests_files = \
    %D%/doubles/forbid.hpp \
    %D%/doubles/verbs_spy.cpp \
    %D%/doubles/verbs_spy.hpp \
    %D%/unit/cuda_reg_test.cpp \
    %D%/unit/host_memory_test.cpp \
    %D%/unit/layers_test.cpp \
    %D%/unit/layout_test.cpp \
    %D%/unit/page_watcher_test.cpp \
    %D%/unit/cost_model.hpp \
    %D%/unit/costs_test.cpp \
    %D%/unit/placement.hpp \
    %D%/unit/plan_model.hpp \
    %D%/unit/plans_test.cpp \
    %D%/unit/queues_test.cpp \
    %D%/unit/registration_cache_test.cpp \
    %D%/unit/ring_test.cpp \
    %D%/unit/settings_test.cpp \
    %D%/unit/shm_test.cpp \
    %D%/unit/verbs_test.cpp \
    %D%/unit/wire_test.cpp
protocol_tests_files = \
    %D%/unit/account_test.cpp \
    %D%/unit/atomics_test.cpp \
    %D%/unit/background_test.cpp \
    %D%/unit/busy_peers_test.cpp \
    %D%/unit/contract_test.cpp \
    %D%/unit/endings_test.cpp \
    %D%/unit/flow_test.cpp \
    %D%/unit/ipc_test.cpp \
    %D%/unit/matching_test.cpp \
    %D%/unit/operation_test.cpp \
    %D%/unit/ordering_test.cpp \
    %D%/unit/path_chooser_test.cpp \
    %D%/unit/pipeline_test.cpp \
    %D%/unit/send_pool_test.cpp \
    %D%/unit/sleep_test.cpp \
    %D%/unit/threads_test.cpp

# The same tests on the stand-in fabric, and those that need it.
check_PROGRAMS += %D%/fabric-tests
%C%_fabric_tests_LDFLAGS = -no-install -Wl,--wrap=clock_gettime,--wrap=memcpy,--wrap=poll,--wrap=sched_yield
%C%_fabric_tests_LDADD = %D%/doubles/libfabric-standin.la $(%C%_unit_tests_LDADD)
%C%_fabric_tests_SOURCES = %D%/doubles/clock.cpp %D%/doubles/clock.hpp %D%/doubles/gpudirect.cpp
nodist_%C%_fabric_tests_SOURCES = $(nodist_%C%_unit_tests_SOURCES) unity/fabric_tests.cpp
EXTRA_%C%_fabric_tests_SOURCES = $(fabric_tests_files)
fabric_tests_files = \
    %D%/fabric/adapters_test.cpp \
    %D%/fabric/bare_rail.hpp \
    %D%/fabric/changes_test.cpp \
    %D%/fabric/cluster.hpp \
    %D%/fabric/datagrams_test.cpp \
    %D%/fabric/failover_test.cpp \
    %D%/fabric/gpudirect_test.cpp \
    %D%/fabric/job.hpp \
    %D%/fabric/limits_test.cpp \
    %D%/fabric/model_test.cpp \
    %D%/fabric/ports_test.cpp \
    %D%/fabric/scale_test.cpp \
    %D%/fabric/stripes_test.cpp \
    %D%/fabric/sysfs.hpp

check_PROGRAMS += %D%/short-path-tests
%C%_short_path_tests_LDFLAGS = -no-install
%C%_short_path_tests_LDADD = $(%C%_unit_tests_LDADD)
%C%_short_path_tests_SOURCES = %D%/unit/short_path_test.cpp
nodist_%C%_short_path_tests_SOURCES = unity/ranks.cpp

# For builds with sanitizers: ThreadSanitizer's tests alone, and a fuzzer, which needs clang.
EXTRA_PROGRAMS = %D%/thread-tests %D%/fuzz-decoders
%C%_thread_tests_LDFLAGS = $(%C%_fabric_tests_LDFLAGS)
%C%_thread_tests_LDADD = $(%C%_fabric_tests_LDADD)
%C%_thread_tests_SOURCES = %D%/doubles/clock.cpp
nodist_%C%_thread_tests_SOURCES = unity/thread_tests.cpp
thread_tests_files = $(ranks_files) %D%/doubles/verbs_spy.cpp %D%/fabric/changes_test.cpp \
    %D%/fabric/failover_test.cpp %D%/fabric/scale_test.cpp %D%/unit/ring_test.cpp %D%/unit/sleep_test.cpp \
    %D%/unit/threads_test.cpp
%C%_fuzz_decoders_LDFLAGS = -no-install -fsanitize=fuzzer
%C%_fuzz_decoders_LDADD = %D%/doubles/libfabric-standin.la $(UNIT_LIBS)
%C%_fuzz_decoders_SOURCES = %D%/fuzz/decoders.cpp
nodist_%C%_fuzz_decoders_SOURCES = unity/ranks.cpp
endif
endif
