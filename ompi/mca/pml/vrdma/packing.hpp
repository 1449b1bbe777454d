// MPI_Pack and MPI_Unpack of device memory with gaps. Open MPI copies such data block by block, and
// has no interface by which a component could take the whole call.
//
// But those two calls construct a convertor, whose class lets us learn of that. When its first
// block comes to us to be copied, we do the whole datatype, and pass over the blocks that follow.
#pragma once

namespace vrdma::pml {

void start_packing_on_devices();
void stop_packing_on_devices();

}  // namespace vrdma::pml
