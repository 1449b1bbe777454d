# VRDMA_TRY_MCA_HEADERS(IF-YES, IF-NO, BODY): compiles what the plugin includes, with OMPI_CPPFLAGS.
AC_DEFUN([VRDMA_TRY_MCA_HEADERS], [
  vrdma_saved=$CPPFLAGS
  CPPFLAGS="$CPPFLAGS $OMPI_CPPFLAGS -I$srcdir -I$srcdir/ompi/mca/common -I$srcdir/ompi/mca/btl/vrdma -I$srcdir/ompi/mca/pml/vrdma"
  AC_COMPILE_IFELSE([AC_LANG_PROGRAM([[#include "openmpi/mpi.hpp"]], [$3])], [$1], [$2])
  CPPFLAGS=$vrdma_saved
])

# VRDMA_USE_OMPI_SOURCE: adds to OMPI_CPPFLAGS the headers of $with_ompi_source that the install
# lacks. Those that Open MPI's own configure writes are derived, if they are among them.
AC_DEFUN([VRDMA_USE_OMPI_SOURCE], [
  AS_IF([test -d "$with_ompi_source"],
    [source_facts=`cat "$with_ompi_source/VERSION" 2>/dev/null`],
    [source_facts=`tar -xOf "$with_ompi_source" --wildcards --no-wildcards-match-slash '*/VERSION' 2>/dev/null`])
  source_version=`printf '%s\n' "$source_facts" | sed -n 's/^major=//p; s/^minor=/./p; s/^release=/./p' | tr -d '\n'`
  AS_IF([test -z "$source_version"],
    [AC_MSG_ERROR([--with-ompi-source=$with_ompi_source is no Open MPI source tree or tarball:
it has no VERSION file.])])
  AS_CASE([$ompi_version],
    ["$source_version"|"$source_version"[[a-z]]*], [],
    ["${source_version%.*}".*], [AC_MSG_WARN([the source is of Open MPI $source_version, and the install is $ompi_version.
The plugin checks when it is loaded that their layouts match.])],
    [AC_MSG_ERROR([--with-ompi-source=$with_ompi_source is of Open MPI $source_version,
and the install is $ompi_version. Name the source that it was built from.])])
  AS_IF([test ! -f "`ompi_path pkgincludedir`/opal_config.h"], [
    "$srcdir/config/derive-headers" "$OMPI_BINDIR/ompi_info" "$with_ompi_source" ompi-headers ||
      AC_MSG_ERROR([could not derive Open MPI's headers from $with_ompi_source; see above.
Its configure needs a C compiler, perl, python3, flex, and libhwloc-dev and libevent-dev.])
    OMPI_CPPFLAGS="$MPI_CPPFLAGS `cat ompi-headers/cppflags`"
  ], [test -d "$with_ompi_source"], [
    OMPI_CPPFLAGS="$OMPI_CPPFLAGS -idirafter `cd "$with_ompi_source" && pwd`"
  ], [
    AS_MKDIR_P([ompi-source])
    tar -xf "$with_ompi_source" -C ompi-source --strip-components=1 --wildcards '*.h'
    OMPI_CPPFLAGS="$OMPI_CPPFLAGS -idirafter `pwd`/ompi-source"
  ])
])

# VRDMA_CHECK_OMPI: finds Open MPI, its internal headers and the place for the plugin.
AC_DEFUN([VRDMA_CHECK_OMPI], [
  AC_ARG_WITH([ompi], [AS_HELP_STRING([--with-ompi=PREFIX],
    [the Open MPI to build for (default: the one on PATH)])])
  AC_ARG_WITH([ompi-source], [AS_HELP_STRING([--with-ompi-source=DIR],
    [its source tree or tarball, for headers that the install lacks (default: PREFIX/src, if it is there)])])
  AC_ARG_WITH([component-dir], [AS_HELP_STRING([--with-component-dir=DIR],
    [where to install the plugin (default: that Open MPI's own component folder)])])

  AC_MSG_CHECKING([for Open MPI])
  AS_CASE([$with_ompi],
    [''|yes], [OMPI_BINDIR=`command -v ompi_info` && OMPI_BINDIR=`dirname "$OMPI_BINDIR"`],
    [OMPI_BINDIR=`cd "$with_ompi/bin" 2>/dev/null && pwd`])
  ompi_version=`"$OMPI_BINDIR/ompi_info" --version 2>/dev/null | sed -n 's/^Open MPI v//p'`
  AC_MSG_RESULT([${ompi_version:-no}])
  AS_CASE([$ompi_version],
    [4.1.*|5.0.*|6.0.*], [],
    [''], [AC_MSG_ERROR([found no working ompi_info in ${with_ompi:-PATH}.
Install the packages openmpi-bin and libopenmpi-dev, or name an Open MPI with --with-ompi=PREFIX.])],
    [AC_MSG_ERROR([vrdma has been tested with Open MPI 4.1, 5.0 and 6.0 only, and this is $ompi_version.
Name another with --with-ompi=PREFIX; contrib/build-openmpi builds one.])])
  ompi_paths=`"$OMPI_BINDIR/ompi_info" --parsable --path all 2>/dev/null`
  ompi_path() { printf '%s\n' "$ompi_paths" | sed -n "s/^path:$[]1://p" | sed 1q; }
  ompi_prefix=`ompi_path prefix`
  ompi_libdir=`ompi_path libdir`
  ompi_incdir=`ompi_path incdir`

  # As system headers, so that our warnings are not applied to them.
  MPI_CPPFLAGS="-DOMPI_SKIP_MPICXX -isystem $ompi_incdir"
  AS_IF([test "$ompi_incdir" = /usr/include], [MPI_CPPFLAGS=-DOMPI_SKIP_MPICXX])
  OMPI_CPPFLAGS="$MPI_CPPFLAGS -isystem `ompi_path pkgincludedir`"
  # Where 4.1 installs the hwloc and libevent that it bundles.
  for dir in "$ompi_incdir"/openmpi/opal/mca/hwloc/hwloc*/hwloc/include \
      "$ompi_incdir"/openmpi/opal/mca/event/libevent*/libevent \
      "$ompi_incdir"/openmpi/opal/mca/event/libevent*/libevent/include; do
    AS_IF([test -d "$dir"], [OMPI_CPPFLAGS="$OMPI_CPPFLAGS -isystem $dir"])
  done
  # Where it found an external PMIx, among others.
  for dir in `"$OMPI_BINDIR/mpicc" --showme:incdirs 2>/dev/null` \
      `pkg-config --variable=includedir pmix 2>/dev/null`; do
    AS_IF([test "$dir" != /usr/include], [OMPI_CPPFLAGS="$OMPI_CPPFLAGS -isystem $dir"])
  done
  AS_IF([test -z "$with_ompi_source" && test -f "$ompi_prefix/src/opal/mca/btl/btl.h"],
    [with_ompi_source=$ompi_prefix/src])
  AS_IF([test -n "$with_ompi_source" && test "$with_ompi_source" != no], [VRDMA_USE_OMPI_SOURCE])

  AC_MSG_CHECKING([for Open MPI's internal headers])
  VRDMA_TRY_MCA_HEADERS([AC_MSG_RESULT([yes])], [
    AC_MSG_RESULT([no])
    AS_IF([test ! -f "`ompi_path pkgincludedir`/opal_config.h" && test "${with_ompi_source:-no}" = no],
      [AC_MSG_ERROR([the Open MPI in $ompi_prefix has no internal headers.
Name its source tarball or tree with --with-ompi-source=DIR, and they are derived from that.
For Debian's own Open MPI, install the package libopenmpi-dev.])],
      [AC_MSG_ERROR([Open MPI's internal headers are incomplete (config.log has the details).
Open MPI 5 installs only some: name its source tree with --with-ompi-source=DIR. In any series they need
the packages libhwloc-dev and libevent-dev, and libpmix-dev if Open MPI uses an external PMIx.])])])

  AC_MSG_CHECKING([whether Open MPI is CUDA-aware])
  VRDMA_TRY_MCA_HEADERS([ompi_cuda=yes], [ompi_cuda=no],
    [[static_assert(vrdma::ompi::is_cuda_aware);]])
  AC_MSG_RESULT([$ompi_cuda])

  AS_CASE([$with_component_dir],
    [''|yes], [componentdir=`ompi_path pkglibdir`],
    [/*], [componentdir=$with_component_dir],
    ['~/'*], [componentdir=$HOME/`echo "$with_component_dir" | cut -c 3-`],
    [AC_MSG_ERROR([--with-component-dir=$with_component_dir must be an absolute path.])])
  # vrdma-bench is linked to this Open MPI, so it goes beside this mpirun.
  AS_IF([test "$prefix" = NONE && test "$ompi_prefix" != /usr], [prefix=$ompi_prefix])

  # Linked as usual, the plugin would bring this libopen-pal into an Open MPI of another series, or
  # fail to load there before it could say why. As an auxiliary it is used only where it is at hand.
  ompi_soname() { $OBJDUMP -p "$ompi_libdir/$[]1.so" 2>/dev/null | sed -n 's/^ *SONAME *//p'; }
  for library in libopen-pal libmpi; do
    AS_IF([test -z "`ompi_soname $library`"], [AC_MSG_ERROR([found no $library.so in $ompi_libdir.
Install the package libopenmpi-dev, or build Open MPI with shared libraries.])])
  done

  AC_SUBST([OPAL_LDFLAGS], ["-Wl,--auxiliary=`ompi_soname libopen-pal` -Wl,-z,lazy"])
  # From 6.0, libmpi has only the bindings, and a program may use libmpi_abi in its place.
  ompi_library=`ompi_soname libopen_mpi`
  AC_SUBST([LIBMPI_LDFLAGS], ["-Wl,--auxiliary=${ompi_library:-`ompi_soname libmpi`}"])
  AC_SUBST([MPI_LIBS], ["-lmpi${ompi_library:+ -lopen_mpi}"])
  AC_SUBST([componentdir])
  AC_DEFINE_UNQUOTED([VRDMA_OMPI_BINDIR], ["$OMPI_BINDIR"], [Where its mpirun is.])
  AC_DEFINE_UNQUOTED([VRDMA_COMPONENT_DIR], ["$componentdir"], [Where the plugin is installed.])
  AC_SUBST([OMPI_BINDIR])
  AC_SUBST([OMPI_SOURCE], [${with_ompi_source:-no}])
  AC_SUBST([OMPI_COMPONENTDIR], [`ompi_path pkglibdir`])
  AC_SUBST([OMPI_CPPFLAGS])
  AC_SUBST([MPI_CPPFLAGS])
  AC_SUBST([OMPI_LDFLAGS], ["-L$ompi_libdir -R$ompi_libdir"])
  AC_SUBST([OMPI_VERSION], [$ompi_version])
  AC_SUBST([OMPI_CUDA], [$ompi_cuda])
  AM_CONDITIONAL([HAVE_ACCELERATORS], [test "${ompi_version%%.*}" -ge 5])
])
