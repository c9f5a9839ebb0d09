// The activation functions of `ops/activations.py`, each accurate to a few float32 roundings. They
// all propagate NaN.
#pragma once

#include "spans.h"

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

// The standard normal CDF, as a minimax rational fit for |x| < 5.6. Beyond that the tail is below
// 1e-8, and the result is 0 or 1.
JN_INLINE Vec cumulative_normal(Vec x) {
  const Vec u = x * x;
  const Vec p =
      (((u * 2.21452887e-8f + 6.35654172e-6f) * u + 1.73851495e-4f) * u + 4.70726401e-3f) * u +
      0.0343761765f;
  const Vec q =
      (((u * 1.18021201e-6f + 7.51021934e-5f) * u + 1.91298243e-3f) * u + 0.0289401284f) * u +
      0.252834009f;
  const Vec near = 0.5f + x * (p * u + 0.398942222f) / (q * u + 1.0f);
  return u < 5.6f * 5.6f ? near : x > 0.0f ? splat(1.0f) : Vec{};
}

// An activation's number is its index in `NAMES` in `ops/activations.py`.
constexpr int kRelu = 1, kGelu = 2, kSilu = 4, kLeakyRelu = 14;

// Calls f with the function of this number.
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

__attribute__((noinline)) inline void activate(float* y, Index count, int number, float slope) {
  with_activation(number, slope, [&](auto f) JN_LAMBDA {
    for_vectors(count, [=](auto at) JN_LAMBDA { at.set(y, f(at(y))); });
  });
}

JN_INLINE Vec gelu_derivative(Vec x) {
  return cumulative_normal(x) + 0.398942280f * x * exp_bounded(-0.5f * x * x);
}

// Calls f(function, pull_back), where pull_back(g, x) is g times the derivative at x. It supports
// the activations in `FUSED_IN_TRAINING` in `ops/activations.py`.
template <class F>
JN_INLINE void with_derivative(int number, float slope, const F& f) {
  if (number == kGelu) {
    f([](Vec x) JN_LAMBDA { return x * cumulative_normal(x); },
      [](Vec g, Vec x) JN_LAMBDA { return g * gelu_derivative(x); });
  } else if (number == kSilu) {
    f([](Vec x) JN_LAMBDA { return x * sigmoid(x); },
      [](Vec g, Vec x) JN_LAMBDA { return g * sigmoid(x) * (1.0f + x * (1.0f - sigmoid(x))); });
  } else if (number == kRelu) {
    f([](Vec x) JN_LAMBDA { return larger(Vec{}, x); },
      [](Vec g, Vec x) JN_LAMBDA { return x > 0.0f ? g : Vec{}; });
  } else {
    const float below = number == kLeakyRelu ? slope : 1;
    f([=](Vec x) JN_LAMBDA { return x >= 0.0f ? x : below * x; },
      [=](Vec g, Vec x) JN_LAMBDA { return x >= 0.0f ? g : below * g; });
  }
}

}  // namespace
}  // namespace jaxnets
