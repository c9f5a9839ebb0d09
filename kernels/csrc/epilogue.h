// What a convolution does to its result while that is in cache: activation(y * scale + shift). The
// per-channel scale and shift hold the bias, and at inference a folded batch norm.
#pragma once

#include "activations.h"
#include "gemm.h"

namespace jaxnets {
namespace {

class Epilogue {
 public:
  // An array with no elements is left out.
  Epilogue(const Call& call, const Array& scale, const Array& shift, Index channels)
      : scale_(or_else(call, scale, channels, 1)),
        shift_(or_else(call, shift, channels, 0)),
        activation_(call.number("activation")),
        slope_(call.number("slope")),
        floor_(activation_ == kRelu ? 0 : -kInf),
        is_empty_(!scale.elements && !shift.elements && !activation_) {}

  // Returns a function that applies the scale, the shift and a ReLU in registers, to the channels
  // at `at`, counted from `channel`. `finish` applies any other activation once those are stored.
  template <class At>
  JN_INLINE auto begin(At at, Index channel) const {
    const Vec scale = at(scale_ + channel), shift = at(shift_ + channel), floor = splat(floor_);
    return [=](Vec y) JN_LAMBDA { return larger(floor, y * scale + shift); };
  }

  JN_INLINE void finish(float* y, Index count) const {
    if (activation_ > kRelu) activate(y, count, activation_, slope_);
  }

  // Applies `begin` and `finish` to rows in memory whose first column is `channel`.
  __attribute__((noinline)) void apply(ListedRows<float> rows, Index count, Index channel,
                                       Index width) const {
    if (is_empty_) return;
    for_vectors(width, [&](auto at) JN_LAMBDA {
      const auto f = begin(at, channel);
      for (Index r = 0; r < count; ++r) at.set(rows[r], f(at(rows[r])));
    });
    for (Index r = 0; r < count && activation_ > kRelu; ++r) finish(rows[r], width);
  }

 private:
  static const float* or_else(const Call& call, const Array& array, Index count, float value) {
    return array.elements ? floats(array) : fill(call.scratch(count), count, value);
  }

  const float *scale_, *shift_;
  int activation_;
  float slope_, floor_;
  bool is_empty_;
};

}  // namespace
}  // namespace jaxnets
