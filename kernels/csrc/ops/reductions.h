// Sum, maximum and log-sum-exp: (x, mask?) -> float32. They read x from memory once, in the tiles
// of `lines.h`. Sum and maximum make a single pass, so they use the larger tiles of `kOnePass`, or
// for short unmasked lines those of `short_lines.h`.
#pragma once

#include <type_traits>

#include "../short_lines.h"
#include "softmax.h"

namespace jaxnets {
namespace {

template <class Monoid>
void reduce(const Call& call) {
  const Shape shape(call);
  const Index length = shape.length, inner = shape.inner;
  const bool is_short =
      inner == 1 ? length <= kShortRow : length <= kShortColumn && length * inner <= kSmallBlock;
  if (is_short && !call.operands[1].data) {
    return Floats(shape.x).visit([&](const auto* x) {
      float* const y = floats(call.results[0]);
      if (inner > 1) return reduce_short_columns<Monoid>(call, x, y, shape.outer, length, inner);
      ShortRows<Monoid, std::decay_t<decltype(*x)>>{x, y, shape.outer, length}.run(call);
    });
  }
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
    // A maximum that is infinite or NaN is the answer itself.
    const auto result = [](Vec top, Vec total) {
      return top - top == 0.0f ? top + log(total) : top;
    };
    block.scatter(floats(call.results[0]), block.each(result, top, sum_exp(block, x, top)));
  });
}

}  // namespace
}  // namespace jaxnets
