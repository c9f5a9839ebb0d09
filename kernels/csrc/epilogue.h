// What a convolution does to its result while that is in registers or in cache:
// pool(activation(y * scale + shift + residual)). The per-channel scale and shift hold the bias,
// and at inference a folded batch norm. A residual and pooling never come together.
#pragma once

#include "activations.h"
#include "windows.h"

namespace jaxnets {
namespace {

class Epilogue {
 public:
  // An array with no elements is left out.
  Epilogue(const Call& call, const Windows& w, const Array& scale, const Array& shift,
           const Array& residual, const float* result)
      : pooled(w.down.pool * w.across.pool),
        residual_(residual.elements ? floats(residual) : nullptr),
        result_(result),
        scale_(or_else(call, scale, w.outputs, 1)),
        shift_(or_else(call, shift, w.outputs, 0)),
        activation_(call.number("activation")),
        slope_(call.number("slope")),
        floor_(activation_ == kRelu ? 0 : -kInf),
        takes_max_(call.number("takes_max")) {}

  // Returns the residual that is added at this address in the result, or null if there is none.
  const float* residual_of(const float* y) const {
    return residual_ ? residual_ + (y - result_) : nullptr;
  }

  // The steps that are taken in registers, for one vector of channels: all up to a ReLU.
  struct InRegisters {
    Vec scale, shift, floor;

    JN_INLINE Vec operator()(Vec y) const { return larger(floor, scaled(y)); }
    JN_INLINE Vec operator()(Vec y, Vec residual) const {
      return larger(floor, scaled(y) + residual);
    }
    JN_INLINE Vec scaled(Vec y) const { return y * scale + shift; }
  };

  // Returns those steps for the channels at `at`, counted from `channel`.
  template <class At>
  JN_INLINE InRegisters begin(At at, Index channel) const {
    return {at(scale_ + channel), at(shift_ + channel), splat(floor_)};
  }

  // Applies any other activation to the `count` rows that `begin` has stored.
  template <class Rows>
  JN_INLINE void finish(const Rows& rows, Index count, Index width) const {
    if (activation_ <= kRelu) return;
    for (Index r = 0; r < count; ++r) activate(rows[r], width, activation_, slope_);
  }

  // Applies `begin` and `finish` to sums in memory, in these channels of the listed pixels.
  __attribute__((noinline)) void apply(ListedRows<float> y, Index count, Range channels) const {
    const ListedRows<float> rows = y.from_column(channels.begin);
    for_vectors(channels.size(), [&](auto at) JN_LAMBDA {
      const InRegisters f = begin(at, channels.begin);
      for (Index r = 0; r < count; ++r) {
        const Vec sum = at(rows[r]);
        at.set(rows[r], residual_ ? f(sum, at(residual_of(rows[r]))) : f(sum));
      }
    });
    finish(rows, count, channels.size());
  }

  // Pools one window into `y`. pixel(i) is the address of its pixel i.
  template <class F>
  JN_INLINE void pool(const F& pixel, float* y, Index width) const {
    takes_max_ ? pool_with<Max>(pixel, y, width) : pool_with<Sum>(pixel, y, width);
  }

  const Index pooled;  // pixels in a pooling window: 1, or an even number

 private:
  static const float* or_else(const Call& call, const Array& array, Index count, float value) {
    return array.elements ? floats(array) : fill(call.scratch(count), count, value);
  }

  template <class Monoid, class F>
  JN_INLINE void pool_with(const F& pixel, float* y, Index width) const {
    const Index count = pooled;
    const float share = 1.0f / count;
    for_vectors(width, [&](auto at) JN_LAMBDA {
      Vec total = Monoid::combine(at(pixel(0)), at(pixel(1)));
      for (Index i = 2; i < count; i += 2) {
        total = Monoid::combine(total, Monoid::combine(at(pixel(i)), at(pixel(i + 1))));
      }
      at.set(y, std::is_same_v<Monoid, Sum> ? total * share : total);
    });
  }

  const float *residual_, *result_, *scale_, *shift_;
  int activation_;
  float slope_, floor_;
  bool takes_max_;
};

}  // namespace
}  // namespace jaxnets
