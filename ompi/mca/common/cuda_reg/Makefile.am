# All of cuda_reg but its ties to Open MPI, so that the unit tests can link it.
noinst_LTLIBRARIES += libcuda_reg.la
libcuda_reg_la_CPPFLAGS = $(AM_CPPFLAGS) $(CUDA_CPPFLAGS)
libcuda_reg_la_LIBADD = -libverbs -ldl
cuda_reg_files = \
    %D%/errand.hpp \
    %D%/gpu.hpp \
    %D%/host_registration.cpp \
    %D%/pool.cpp \
    %D%/registry.cpp \
    %D%/round_up.hpp \
    ompi/mca/common/parsing/text.hpp
if HAVE_CUDA
cuda_reg_files += \
    %D%/cuda_gpu.hpp \
    %D%/driver.cpp \
    %D%/driver.hpp \
    %D%/gpu.cpp \
    %D%/gpu_copies.cpp \
    %D%/gpu_sharing.cpp
else
cuda_reg_files += %D%/gpu_absent.cpp
endif

# It goes beside the plugin with the help files, so that the one folder can be put anywhere.
component_LTLIBRARIES += libmca_common_cuda_reg.la
libmca_common_cuda_reg_la_CPPFLAGS = $(AM_CPPFLAGS) $(OMPI_CPPFLAGS)
libmca_common_cuda_reg_la_LDFLAGS = -version-info 0:0:0 $(OPAL_LDFLAGS)
libmca_common_cuda_reg_la_LIBADD = libcuda_reg.la
libmca_common_cuda_reg_la_SOURCES = %D%/mca.cpp %D%/mca.hpp %D%/opal.hpp
dist_component_DATA += %D%/help-mpi-common-cuda-reg.txt

cuda_regdir = $(includedir)/cuda_reg
cuda_reg_HEADERS = %D%/cuda_reg.hpp
