ACLOCAL_AMFLAGS = -I config/aux -I config

AM_CPPFLAGS = -I$(srcdir)/ompi/mca/btl/vrdma -I$(srcdir)/ompi/mca/common -I$(srcdir)/tools \
    -I$(srcdir)/test $(ASSERT_CPPFLAGS)
# Fields that were stored one by one and are loaded as a vector stall a short message for 15 cycles.
AM_CXXFLAGS = -Wall -Wextra -pthread -fno-tree-slp-vectorize

noinst_LTLIBRARIES =
component_LTLIBRARIES =
dist_component_DATA =
EXTRA_DIST = CONTRIBUTING.md NEWS README README.md LICENSE autogen.sh config/derive-headers contrib debian docs examples packaging

include ompi/mca/common/cuda_reg/Makefile.am
include ompi/mca/btl/vrdma/Makefile.am
include ompi/mca/pml/vrdma/Makefile.am
include ompi/mca/coll/vrdma/Makefile.am
if HAVE_ACCELERATORS
mca_btl_vrdma_la_SOURCES += ompi/mca/accelerator/vrdma/component.cpp ompi/mca/op/vrdma/component.cpp
FRAMEWORKS = pml coll accelerator op
else
FRAMEWORKS = pml coll
endif
include tools/Makefile.am
include test/Makefile.am

# Open MPI would try to load the .la files, and nothing links against them.
install-data-hook:
	cd '$(DESTDIR)$(componentdir)' && rm -f libmca_common_cuda_reg.la mca_btl_vrdma.la && \
	    for framework in $(FRAMEWORKS); do ln -sf mca_btl_vrdma.so mca_$${framework}_vrdma.so; done

uninstall-local:
	rm -f '$(DESTDIR)$(componentdir)'/libmca_common_cuda_reg.so* '$(DESTDIR)$(componentdir)'/mca_*_vrdma.so

distclean-local:
	rm -rf ompi-headers ompi-source

AM_DISTCHECK_CONFIGURE_FLAGS = --with-ompi='$(OMPI_BINDIR)/..' --with-ompi-source='$(OMPI_SOURCE)' \
    --with-component-dir="$$dc_install_base/lib/openmpi"
