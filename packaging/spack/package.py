"""Copy this to packages/vrdma in a Spack repository, and run `spack install vrdma` in a folder
that has the tarball of `make dist`."""

import os
from typing import Any

from spack.package import AutotoolsPackage, depends_on, variant, version


class Vrdma(AutotoolsPackage):  # type: ignore[misc]
    """A GPU-aware RDMA and shared-memory transport for Open MPI."""

    url = f"file://{os.getcwd()}/vrdma-0.3.0.tar.gz"
    manual_download = True

    version("0.3.0")
    variant("cuda", default=False, description="Take device buffers")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("flex", type="build")
    depends_on("perl", type="build")
    depends_on("python@3.9:", type=("build", "run"))
    depends_on("rdma-core@35:")
    depends_on("openmpi@4.1:5.0")
    depends_on("cuda@11.7:", type="build", when="+cuda")
    depends_on("cuda@11.7:", type="build", when="^openmpi+cuda")

    def configure_args(self) -> list[str]:
        ompi = self.spec["openmpi"]
        # Open MPI installs only some of the headers that the plugin needs.
        ompi.package.do_stage()
        return [
            f"--with-ompi={ompi.prefix}",
            f"--with-ompi-source={ompi.package.stage.source_path}",
            f"--with-component-dir={self.prefix.lib.openmpi}",
            f"--with-cuda={self.spec['cuda'].prefix if 'cuda' in self.spec else 'no'}",
        ]

    def setup_run_environment(self, env: Any) -> None:
        folders = [self.prefix.lib.openmpi, self.spec["openmpi"].prefix.lib.openmpi]
        env.set("OMPI_MCA_mca_base_component_path", ":".join(folders))
        env.set("OMPI_MCA_btl", "vrdma")
