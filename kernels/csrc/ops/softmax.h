// Softmax, log-softmax and their backward passes, in the tiles of `lines.h`. Each input is read
// from memory once and each output written once; the passes between stay in cache. The backward
// passes along plain rows go to `pipelined_rows.h`.
#pragma once

#include "../pipelined_rows.h"

namespace jaxnets {
namespace {

// Sums exp(x - top). This pass is compute-bound, so it prefetches the next tile and the outputs.
template <class B, class T, class... Outputs>
Stat sum_exp(const B& block, const T* x, const Stat& top, const Outputs*... outputs) {
  return block.reduce(
      Sum{},
      [=](auto at, Vec top) JN_LAMBDA {
        at.prefetch_always(x);
        (at.prepare(outputs), ...);
        return exp_bounded(at(x) - top);
      },
      top);
}

// (x, mask?) -> y
void softmax(const Call& call) {
  const bool quiet = call.number("quiet");
  for_lines(call, call.operands[1], [&](const auto& block, const auto* x) {
    auto* y = data_like(x, call.results[0]);
    // Until their scale is known, the exponentials are stored on the stack, or in y if they do not
    // fit. In bfloat16 that would round them twice, so they are recomputed instead.
    constexpr bool kStoresExp = sizeof *x == sizeof(float);
    Scratch scratch;
    float* const spare = block.place_in(scratch);
    float* const stored = spare ? spare : reinterpret_cast<float*>(y);
    const float least = quiet ? 0.0f : -kInf;  // a quiet softmax has an extra logit of 0
    const Stat top = block.each([=](Vec top) { return larger(top, splat(least)); },
                                block.reduce(QuickMax{}, elements(x)));
    const Stat total = [&] {
      if constexpr (!kStoresExp) {
        return sum_exp(block, x, top, y);
      } else {
        const auto store_exp = [=](auto at, Vec top) JN_LAMBDA {
          at.prefetch_always(x);
          at.prepare(y);
          const Vec e = exp_bounded(at(x) - top);
          at.set(stored, e);
          return e;
        };
        return block.reduce(Sum{}, store_exp, top);
      }
    }();
    const Stat scale = block.each(
        [=](Vec total, Vec top) { return 1.0f / (quiet ? total + exp_bounded(-top) : total); },
        total, top);
    block.map(
        [=](auto at, Vec top, Vec scale) JN_LAMBDA {
          const Vec v =
              at.unless_masked((kStoresExp ? at(stored) : exp_bounded(at(x) - top)) * scale, 0.0f);
          spare ? at.emit(y, v) : at.set(y, v);
        },
        top, scale);
  });
}

// (x, mask?) -> log_y
void log_softmax(const Call& call) {
  for_lines(call, call.operands[1], [&](const auto& block, const auto* x) {
    auto* log_y = data_like(x, call.results[0]);
    const Stat top = block.reduce(QuickMax{}, elements(x));
    const Stat log_total = block.each([](Vec v) { return log(v); }, sum_exp(block, x, top, log_y));
    block.map([=](auto at, Vec top, Vec log_total)
                  JN_LAMBDA { at.emit(log_y, at.unless_masked((at(x) - top) - log_total, -kInf)); },
              top, log_total);
  });
}

// (g, y, mask?) -> dx
void softmax_backward(const Call& call) {
  const auto term = [](Vec g, Vec y) JN_LAMBDA { return y * g; };
  const auto result = [](Vec g, Vec y, Vec dot) JN_LAMBDA { return y * (g - dot); };
  if (in_pipelined_rows(call, call.operands[2], term, result)) return;
  for_lines(call, call.operands[2], [&](const auto& block, const auto* g) {
    const auto* y = data_like(g, call.operands[1]);
    auto* dx = data_like(g, call.results[0]);
    const Stat dot = block.reduce(Sum{}, [=](auto at) JN_LAMBDA {
      at.prepare(dx);
      return term(at(g), at(y));
    });
    block.map(
        [=](auto at, Vec dot) JN_LAMBDA {
          at.prefetch(g);
          at.prefetch(y);
          at.emit(dx, at.unless_masked(result(at(g), at(y), dot), 0.0f));
        },
        dot);
  });
}

// (g, log_y, mask?) -> dx
void log_softmax_backward(const Call& call) {
  const auto term = [](Vec g, Vec) JN_LAMBDA { return g; };
  const auto result = [](Vec g, Vec log_y, Vec total) JN_LAMBDA { return g - exp(log_y) * total; };
  if (in_pipelined_rows(call, call.operands[2], term, result)) return;
  for_lines(call, call.operands[2], [&](const auto& block, const auto* g) {
    const auto* log_y = data_like(g, call.operands[1]);
    auto* dx = data_like(g, call.results[0]);
    block.map(
        [=](auto at, Vec total) JN_LAMBDA {
          at.prefetch(g);
          at.prefetch(log_y);
          at.emit(dx, at.unless_masked(result(at(g), at(log_y), total), 0.0f));
        },
        block.reduce(Sum{}, elements(g)));
  });
}

}  // namespace
}  // namespace jaxnets
