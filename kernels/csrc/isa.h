// The kernels are compiled once per instruction set; this picks among the copies at run time.
#pragma once

#include <string_view>

#include "call.h"

#define JAXNETS_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxnets {

// Returns the named kernel for the instruction set in use, or null if there is no such kernel.
const Kernel* find_kernel(std::string_view name);

}  // namespace jaxnets
