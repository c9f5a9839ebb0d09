// Cross-entropy with integer labels, in the row tiles of `lines.h`. The forward kernel reads the
// logits once and saves two numbers for each row: `top`, the maximum, and `total`, the sum of
// exp(x - top). From those the backward kernel writes the gradient in a single pass.
//
// A label outside the classes is never used as an index: it makes its row NaN.
#pragma once

#include "softmax.h"

namespace jaxnets {
namespace {

// (logits, labels, mask?) -> loss, top, total
void cross_entropy(const Call& call) {
  const auto* labels = static_cast<const int32_t*>(call.operands[1].data);
  const auto* mask = static_cast<const bool*>(call.operands[2].data);
  const float smoothing = call.number("smoothing");
  for_last_axis(call, [&](const auto& block, const auto* x) {
    const Index classes = block.length;
    const Stat top = block.reduce(QuickMax{}, elements(x));
    const Stat total = sum_exp(block, x, top);
    Stat loss = block.each([](Vec total) { return log(total); }, total);
    const Stat gaps =
        smoothing == 0.0f
            ? block.each([] { return Vec{}; })
            : block.reduce(
                  Sum{}, [=](auto at, Vec top) JN_LAMBDA { return top - at(x); }, top);
    for (int r = 0; r < block.lines; ++r) {
      const Index row = block.first_line + r, label = labels[row];
      const float logit = 0 <= label && label < classes ? scalar(x[row * classes + label]) : kNan;
      loss.line[r] +=
          (1.0f - smoothing) * (top.line[r] - logit) + smoothing / classes * gaps.line[r];
      if (mask && !mask[row]) loss.line[r] = 0.0f;
    }
    block.scatter(data_like(x, call.results[0]), loss);
    block.scatter(floats(call.results[1]), top);
    block.scatter(floats(call.results[2]), total);
  });
}

// (logits, labels, top, total, g, mask?) -> dlogits
void cross_entropy_backward(const Call& call) {
  const auto* mask = static_cast<const bool*>(call.operands[5].data);
  const float smoothing = call.number("smoothing");
  for_last_axis(call, [&](const auto& block, const auto* x) {
    auto* dx = data_like(x, call.results[0]);
    const int32_t classes = block.length;
    // The labels' bits travel in a Stat; nothing does float arithmetic on them.
    const Stat label = block.gather(floats(call.operands[1]));
    const Stat g = block.each(
        [=](Vec g, Vec label) { return (Bits)label < uint32_t(classes) ? g : splat(kNan); },
        block.gather(data_like(x, call.operands[4])), label);
    const Stat scale = block.each([](Vec g, Vec total) { return g / total; }, g,
                                  block.gather(floats(call.operands[3])));
    const float miss = smoothing / classes, hit = 1.0f - smoothing;
    block.map(
        [=](auto at, Vec top, Vec scale, Vec label, Vec g) JN_LAMBDA {
          Vec slope = exp_bounded(at(x) - top) * scale - g * miss;
          const uint32_t lane = ((Bits)label)[0] - uint32_t(at.position);
          if (__builtin_expect(lane < kLanes, 0))
            slope -= (Bits)lane_numbers() == lane ? g * hit : Vec{};
          at.emit(dx, slope);
        },
        block.gather(floats(call.operands[2])), scale, label, g);
    for (Index row = block.first_line; mask && row < block.first_line + block.lines; ++row) {
      if (!mask[row]) std::memset(dx + row * classes, 0, classes * sizeof *dx);
    }
  });
}

}  // namespace
}  // namespace jaxnets
