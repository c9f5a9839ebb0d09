// Runs several convolutions in a row, a few images at a time.
#pragma once

#include "call.h"

namespace jaxnets {

// `convolution` is the kernel for one layer. `convolution_chain.cc` describes the call.
void run_convolution_chain(const Call& call, void (*convolution)(const Call&));

}  // namespace jaxnets
