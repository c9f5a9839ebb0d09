// The exact GELU in float32. Threads take spans of 16K elements, and each array is read or written
// once. The backward kernel needs only the input, where XLA would save two more arrays.
#pragma once

#include "../activations.h"
#include "../spans.h"
#include "../threads.h"

namespace jaxnets {
namespace {

// The result is f(a, b) of the two operands. Where there is only one, b is a.
template <class F>
void elementwise(const Call& call, const F& f) {
  const Index count = call.results[0].elements, span = kTaskElements / 2;
  parallel_for(call, ceil_div(count, span), [&](Index task) {
    const Index begin = task * span;
    const float *first = floats(call.operands[0]) + begin, *second = floats(call.operands[1]);
    second = second ? second + begin : first;
    float* out = floats(call.results[0]) + begin;
    for_vectors(lesser(span, count - begin),
                [=](auto at) JN_LAMBDA { at.set(out, f(at(first), at(second))); });
  });
}

void gelu(const Call& call) {
  elementwise(call, [](Vec x, Vec) JN_LAMBDA { return x * cumulative_normal(x); });
}

// (g, x) -> the gradient at x
void gelu_backward(const Call& call) {
  elementwise(call, [](Vec g, Vec x) JN_LAMBDA { return g * gelu_derivative(x); });
}

}  // namespace
}  // namespace jaxnets
