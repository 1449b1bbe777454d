// The headers of Open MPI's windows. Their layout is the same in 4.1 and 5.0.
#pragma once

#include "ompi/mca/coll/vrdma/ompi.hpp"

extern "C" {
#include "ompi/datatype/ompi_datatype_internal.h"
#include "ompi/mca/osc/osc.h"
#include "ompi/win/win.h"
}
