// Runs several convolutions in a row, a few images at a time.
#pragma once

#include "call.h"

namespace jaxnets {

// The arithmetic, for one instruction set.
struct ChainSteps {
  void (*convolution)(const Call&);
  void (*add)(const float* from, float* to, Index length);
};

// `convolution_chain.cc` describes the call.
void run_convolution_chain(const Call& call, ChainSteps steps);

}  // namespace jaxnets
