// MPI_Pack and MPI_Unpack of device memory with gaps. Open MPI copies such data block by block.
// When the first block comes to us, we do the whole datatype, and pass over the blocks that follow.
#pragma once

namespace vrdma::pml {

void start_packing_on_devices();
void stop_packing_on_devices();

}  // namespace vrdma::pml
