// The kernels are compiled once per instruction set; this picks among the copies at run time.
#pragma once

#include "call.h"

#define JAXNETS_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxnets {

// The kernels of the instruction set in use, ended by a null name.
const Kernel* active_kernels();

}  // namespace jaxnets
