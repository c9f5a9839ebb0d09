// The activation functions of `_activations.py`, each within a few float32 roundings. NaN stays
// NaN.
#pragma once

#include "simd.h"

namespace jaxnets {
namespace {

JN_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

JN_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

JN_INLINE Vec tanh(Vec x) {
  const Vec e = expm1_bounded(smaller(splat(40.0f), x + x));
  return e / (e + 2.0f);
}

JN_INLINE Vec elu(Vec x, float scale) {
  return x > 0.0f ? x : scale * expm1_bounded(smaller(Vec{}, x));
}

JN_INLINE Vec softplus(Vec x) {
  const Vec e = exp_bounded(-magnitude(x)), rounded = 1.0f + e;
  return larger(Vec{}, x) + (log(rounded) + (e - (rounded - 1.0f)) / rounded);
}

// The normal distribution's, by Abramowitz and Stegun's 7.1.26 for erfc.
JN_INLINE Vec cumulative_normal(Vec x) {
  const Vec t = 1.0f / (1.0f + 0.3275911f * 0.707106781f * magnitude(x));
  const Vec high = (1.061405429f * t - 1.453152027f) * t + 1.421413741f;
  const Vec series = ((high * t - 0.284496736f) * t + 0.254829592f) * t;
  const Vec tail = 0.5f * series * exp_bounded(-0.5f * x * x);
  return x > 0.0f ? 1.0f - tail : tail;
}

// Calls f with the function of this number: its place in `NAMES` there.
template <class F>
JN_INLINE void with_activation(int number, float slope, const F& f) {
#define JN_CASE(number, value) \
  case number:                 \
    return f([=](Vec x) JN_LAMBDA { return value; })
  switch (number) {
    JN_CASE(0, x);
    JN_CASE(1, larger(Vec{}, x));
    JN_CASE(2, x * cumulative_normal(x));
    JN_CASE(3, x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)));
    JN_CASE(4, x * sigmoid(x));
    JN_CASE(5, elu(x, 1.0f));
    JN_CASE(6, 1.05070099f * elu(x, 1.67326324f));
    JN_CASE(7, softplus(x));
    JN_CASE(8, x * tanh(softplus(x)));
    JN_CASE(9, sigmoid(x));
    JN_CASE(10, tanh(x));
    JN_CASE(11, x / (1.0f + magnitude(x)));
    JN_CASE(12, exp_bounded(-x * x));
    JN_CASE(13, x > 0.0f ? splat(1.0f) : x == x ? Vec{} : x);
    JN_CASE(14, x >= 0.0f ? x : slope * x);
    JN_CASE(15, smaller(splat(1.0f), larger(Vec{}, slope * x + 0.5f)));
  }
#undef JN_CASE
}

}  // namespace
}  // namespace jaxnets
