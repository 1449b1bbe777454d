# What vrdma needs besides Open MPI.

AC_DEFUN([VRDMA_CHECK_CXX], [
  CXX="$CXX -std=c++20"
  AC_MSG_CHECKING([whether $CXX has the C++20 library])
  AC_COMPILE_IFELSE([AC_LANG_PROGRAM([[
      #include <atomic>
      #include <memory>
      #include <span>
    ]], [[int n = *std::make_unique_for_overwrite<int>() = 0; return std::atomic_ref(std::span(&n, 1).front()).load();]])],
    [AC_MSG_RESULT([yes])],
    [AC_MSG_RESULT([no])
     AC_MSG_ERROR([vrdma needs a C++20 compiler. Install the package g++ (11 or later), or set CXX.
On RHEL 8 and its kin, install gcc-toolset-12 and load it: source /opt/rh/gcc-toolset-12/enable])])
])

# On x86, GCC clears and copies structures with "rep" instructions. One of those takes as long to
# start as a tenth of a short put does in all.
# It also stops inlining even one-line functions once a file has grown by 40%, and those of the short
# path grow by more.
AC_DEFUN([VRDMA_CHECK_TUNING], [
  saved_CXXFLAGS=$CXXFLAGS
  for flag in -mstringop-strategy=libcall --param=inline-unit-growth=200; do
    AC_MSG_CHECKING([whether $CXX takes $flag])
    CXXFLAGS="$saved_CXXFLAGS -Werror $flag"
    AC_COMPILE_IFELSE([AC_LANG_PROGRAM()],
      [AC_MSG_RESULT([yes])
       TUNING_CXXFLAGS="$TUNING_CXXFLAGS $flag"],
      [AC_MSG_RESULT([no])])
  done
  AC_SUBST([TUNING_CXXFLAGS])
  CXXFLAGS=$saved_CXXFLAGS
])

AC_DEFUN([VRDMA_CHECK_VERBS], [
  AC_CHECK_DECL([ibv_is_fork_initialized], [], [AC_MSG_ERROR([found no verbs headers of rdma-core 35 or later.
Install the package libibverbs-dev (rdma-core-devel on RPM systems). No RDMA device is needed.])],
    [[#include <infiniband/verbs.h>]])
])

AC_DEFUN([VRDMA_CHECK_CUDA], [
  AC_ARG_WITH([cuda], [AS_HELP_STRING([--with-cuda=DIR],
    [the CUDA toolkit, of which cuda.h and nvcc are used (default: $CUDA_HOME, /usr/local/cuda or /usr)])])
  AC_MSG_CHECKING([for cuda.h])
  cuda_header=
  AS_CASE([$with_cuda],
    [no], [set --],
    [''|yes], [set -- "${CUDA_HOME:-/usr/local/cuda}" /usr/local/cuda /usr],
    [set -- "$with_cuda"])
  for dir; do
    AS_IF([test -z "$cuda_header" && test -f "$dir/include/cuda.h"],
      [cuda_header=`cd "$dir/include" && pwd`])
  done
  AC_MSG_RESULT([${cuda_header:-no}])

  cuda_advice="Install the CUDA toolkit (the package nvidia-cuda-dev), and name it with --with-cuda=DIR."
  AS_IF([test -z "$cuda_header" && test "${with_cuda:-no}" != no],
    [AC_MSG_ERROR([--with-cuda=$with_cuda has no include/cuda.h.
$cuda_advice])])
  AS_IF([test -z "$cuda_header" && test "$ompi_cuda" = yes],
    [AC_MSG_ERROR([this Open MPI is CUDA-aware and will hand vrdma device buffers, so cuda.h is needed.
$cuda_advice])])
  AS_IF([test -n "$cuda_header" && test "$cuda_header" != /usr/include],
    [CUDA_CPPFLAGS="-isystem $cuda_header"])
  AS_IF([test -n "$cuda_header"], [
    vrdma_saved=$CPPFLAGS
    CPPFLAGS="$CPPFLAGS $CUDA_CPPFLAGS"
    AC_CHECK_DECL([cuMemGetHandleForAddressRange], [], [AC_MSG_ERROR([$cuda_header/cuda.h is older than CUDA 11.7.
Name a later toolkit with --with-cuda=DIR; the driver itself may be as old as 11.1.])], [[#include <cuda.h>]])
    CPPFLAGS=$vrdma_saved
  ])
  AS_IF([test "$ompi_cuda" = no && test "${ompi_version%%.*}" -lt 5],
    [device_summary="off: this Open MPI is not CUDA-aware. Name any Open MPI 5 with
                   --with-ompi=PREFIX, such as the one that contrib/build-openmpi makes"],
    [test -z "$cuda_header"],
    [device_summary="off: there is no cuda.h. Name a CUDA toolkit with --with-cuda=DIR"],
    [device_summary="on (cuda.h in $cuda_header; libcuda is loaded at run time)"])
  AC_SUBST([CUDA_CPPFLAGS])
  AM_CONDITIONAL([HAVE_CUDA], [test -n "$cuda_header"])
])

# The kernel is built for the oldest GPU that this nvcc knows. The driver compiles that for any later.
AC_DEFUN([VRDMA_CHECK_NVCC], [
  AC_ARG_VAR([NVCC], [the CUDA compiler (default: the toolkit's), or no])
  AS_IF([test -n "$cuda_header" && test "$NVCC" != no],
    [AC_PATH_PROG([NVCC], [nvcc], [no], [$cuda_header/../bin:$PATH])], [NVCC=no])
  AS_IF([test "$NVCC" != no], [
    AC_MSG_CHECKING([whether $NVCC builds the kernel])
    nvcc_arch=`"$NVCC" --list-gpu-arch 2>&AS_MESSAGE_LOG_FD | sort -t _ -k 2n | head -n 1`
    NVCC_FLAGS="-std=c++17 -ptx -arch=$nvcc_arch -allow-unsupported-compiler -Wno-deprecated-gpu-targets"
    # With _GNU_SOURCE, a recent glibc declares functions that clash with CUDA's.
    NVCC_FLAGS="$NVCC_FLAGS -U_GNU_SOURCE"
    AS_IF(["$NVCC" $NVCC_FLAGS -I"$srcdir/ompi/mca/common" -o /dev/null \
             "$srcdir/ompi/mca/common/cuda_reg/kernel/apply.cu" >&AS_MESSAGE_LOG_FD 2>&1],
      [AC_MSG_RESULT([yes])], [AC_MSG_RESULT([no; see config.log]); NVCC=no])
  ])
  AS_IF([test "$NVCC" != no], [kernel_summary="on (for $nvcc_arch and later, by $NVCC)"],
    [NVCC=
     kernel_summary="off: there is no nvcc that works. Device data with gaps will be
                   packed by the copy engine, which is slow, and reduced by the CPU.
                   Name one with NVCC=PATH"])
  AC_SUBST([NVCC_FLAGS])
])

AC_DEFUN([VRDMA_CHECK_GTEST], [
  AC_CHECK_HEADER([gtest/gtest.h], [have_gtest=yes], [have_gtest=no], [AC_INCLUDES_DEFAULT])
  AS_IF([test $have_gtest = no], [tests_summary="off: install the package libgtest-dev"],
    [test -z "$cuda_header"], [tests_summary="MPI tests only: the unit tests need cuda.h"],
    [tests_summary=on])
  AM_CONDITIONAL([HAVE_GTEST], [test $have_gtest = yes])
])
