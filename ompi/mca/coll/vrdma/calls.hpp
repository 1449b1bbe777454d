// From the arguments of MPI's collectives to a Request.
//
// Each returns null for a call that is left to the component below. That depends only on what MPI
// has all ranks agree on, and never on a rank's own datatypes or kinds of memory.
#pragma once

#include "ompi/mca/coll/vrdma/request.hpp"

namespace vrdma::coll::calls {

using Type = ompi_datatype_t*;
using ompi::Count;
using ompi::Counts;
using ompi::Displacements;

Request* barrier(Module& module);
Request* bcast(Module& module, void* data, Count count, Type type, int root);
Request* reduce(Module& module, const void* in, void* out, Count count, Type type, ompi_op_t* op,
                int root);
Request* allreduce(Module& module, const void* in, void* out, Count count, Type type,
                   ompi_op_t* op);
Request* reduce_scatter(Module& module, const void* in, void* out, Counts counts, Type type,
                        ompi_op_t* op);
Request* reduce_scatter_block(Module& module, const void* in, void* out, Count count, Type type,
                              ompi_op_t* op);
Request* allgather(Module& module, const void* in, Count in_count, Type in_type, void* out,
                   Count out_count, Type out_type);
Request* allgatherv(Module& module, const void* in, Count in_count, Type in_type, void* out,
                    Counts counts, Displacements displacements, Type out_type);
Request* alltoall(Module& module, const void* in, Count in_count, Type in_type, void* out,
                  Count out_count, Type out_type);
Request* alltoallv(Module& module, const void* in, Counts in_counts, Displacements in_displacements,
                   Type in_type, void* out, Counts out_counts, Displacements out_displacements,
                   Type out_type);

}  // namespace vrdma::coll::calls
