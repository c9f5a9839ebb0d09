// The kernels are compiled once per instruction set; this picks among the copies at run time.
#pragma once

#include <string_view>

#include "call.h"

#define JAXNETS_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxnets {

// The copy for the instruction set in use; null if there is none of this name.
const Kernel* find_kernel(std::string_view name);

}  // namespace jaxnets
