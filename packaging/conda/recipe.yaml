# For rattler-build. conda-forge's Open MPI has no internal headers, so name its source:
#
#   VRDMA_OMPI_SOURCE=$PWD/openmpi-5.0.11.tar.bz2 rattler-build build -c conda-forge -r packaging/conda
package:
  name: vrdma
  version: 0.3.0

source:
  path: ../..

build:
  script:
    env:
      VRDMA_OMPI_SOURCE: ${{ env.get("VRDMA_OMPI_SOURCE") }}
    content:
      - ./autogen.sh
      - >-
        ./configure --prefix="$PREFIX" --with-ompi="$PREFIX" --with-ompi-source="$VRDMA_OMPI_SOURCE"
        --with-cuda="$PREFIX/targets/$(uname -m)-linux"
      - make -j "$CPU_COUNT" install

requirements:
  build:
    - c-compiler
    - cxx-compiler
    - autoconf
    - automake
    - libtool
    - make
    - pkg-config
    - flex
    - perl
    - python
  host:
    - openmpi 5.0.*
    - rdma-core
    - libhwloc
    - libevent
    - cuda-cudart-dev 12.*
  run:
    - ${{ pin_compatible("openmpi", upper_bound="x.x") }}
    - python >=3.9
  ignore_run_exports:
    from_package:
      - cuda-cudart-dev

tests:
  - script:
      - >-
        mpirun --allow-run-as-root --oversubscribe -np 2 --mca btl vrdma
        vrdma-bench latency --sizes 8,1M --verify | grep 'Lane: shm'

about:
  license: BSD-3-Clause
  license_file: LICENSE
  summary: GPU-aware RDMA and shared-memory transport for Open MPI
