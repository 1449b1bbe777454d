# The tests use these buffers too.
noinst_LTLIBRARIES += libbuffer.la
libbuffer_la_LIBADD = -ldl
libbuffer_la_SOURCES = %D%/bench/buffer.cpp %D%/bench/buffer.hpp %D%/bench/cuda.hpp

bin_PROGRAMS = vrdma-bench
vrdma_bench_CPPFLAGS = $(AM_CPPFLAGS) $(MPI_CPPFLAGS)
vrdma_bench_LDFLAGS = $(OMPI_LDFLAGS)
vrdma_bench_LDADD = libbuffer.la -lmpi
vrdma_bench_SOURCES = \
    %D%/bench/main.cpp \
    %D%/bench/measure.cpp \
    %D%/bench/measure.hpp \
    %D%/bench/options.cpp \
    %D%/bench/options.hpp \
    %D%/bench/variables.hpp
