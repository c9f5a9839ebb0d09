// Sum, maximum and log-sum-exp: (x, mask?) -> float32. They read x from memory once, in the tiles
// of `lines.h`. Sum and maximum make a single pass, so they use the larger tiles of `kOnePass`.
#pragma once

#include "softmax.h"

namespace jaxnets {
namespace {

template <class Monoid>
void reduce(const Call& call) {
  for_lines(
      call, call.operands[1],
      [&](const auto& block, const auto* x) {
        block.scatter(floats(call.results[0]), block.reduce(Monoid{}, elements(x)));
      },
      kOnePass);
}

void logsumexp(const Call& call) {
  for_lines(call, call.operands[1], [&](const auto& block, const auto* x) {
    const Stat top = block.reduce(Max{}, elements(x));
    block.scatter(floats(call.results[0]),
                  block.each(
                      [](Vec top, Vec total) {
                        return top - top == 0.0f ? top + log(total)
                                                 : top;  // infinity or NaN is the answer itself
                      },
                      top, sum_exp(block, x, top)));
  });
}

}  // namespace
}  // namespace jaxnets
