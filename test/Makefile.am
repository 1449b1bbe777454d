# `make check` builds the test programs; test/run runs them.
TEST_CPPFLAGS = $(AM_CPPFLAGS) -I$(srcdir)/%D%
check_PROGRAMS =
check_LTLIBRARIES =
EXTRA_DIST += %D%/run %D%/lib.sh %D%/bench %D%/gpu %D%/jobs %D%/vm

if HAVE_GTEST
check_PROGRAMS += %D%/mpi-tests
%C%_mpi_tests_CPPFLAGS = $(TEST_CPPFLAGS) $(MPI_CPPFLAGS)
%C%_mpi_tests_LDFLAGS = -no-install $(OMPI_LDFLAGS)
%C%_mpi_tests_LDADD = libbuffer.la -lgtest -lmpi
%C%_mpi_tests_SOURCES = \
    %D%/mpi/device_test.cpp \
    %D%/mpi/host_test.cpp \
    %D%/mpi/job.cpp \
    %D%/mpi/job.hpp \
    %D%/mpi/main.cpp

if HAVE_CUDA
# The stand-in libcuda.so.1. It is never installed; -rpath only makes libtool build it shared.
check_LTLIBRARIES += %D%/doubles/libcuda.la
%C%_doubles_libcuda_la_CPPFLAGS = $(TEST_CPPFLAGS) $(CUDA_CPPFLAGS)
%C%_doubles_libcuda_la_LDFLAGS = -rpath /nowhere -version-info 1:0:0
%C%_doubles_libcuda_la_SOURCES = \
    %D%/doubles/libcuda/contexts.cpp \
    %D%/doubles/libcuda/machine.cpp \
    %D%/doubles/libcuda/machine.hpp \
    %D%/doubles/libcuda/memory.cpp \
    %D%/doubles/libcuda/standin.hpp \
    %D%/doubles/libcuda/streams.cpp

check_PROGRAMS += %D%/unit-tests
%C%_unit_tests_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_unit_tests_LDFLAGS = -no-install
%C%_unit_tests_LDADD = libvrdma.la libcuda_reg.la libbuffer.la %D%/doubles/libcuda.la \
    -lgtest_main -lgtest
%C%_unit_tests_SOURCES = \
    %D%/doubles/forbid_cma.hpp \
    %D%/doubles/verbs_spy.cpp \
    %D%/doubles/verbs_spy.hpp \
    %D%/unit/contract_test.cpp \
    %D%/unit/cuda_reg_test.cpp \
    %D%/unit/pipeline_test.cpp \
    %D%/unit/rank.cpp \
    %D%/unit/rank.hpp \
    %D%/unit/ring_test.cpp \
    %D%/unit/settings_test.cpp \
    %D%/unit/shm_test.cpp \
    %D%/unit/verbs_test.cpp
endif
endif
