// Layer normalisation along the last axis, in the row tiles of `lines.h`. Each array is read or
// written once: the backward kernel recomputes the statistics in cache, and adds each chunk of rows
// into one row of partial sums for the scale and one for the bias.
//
// x is (groups, rows, width), and the float32 scale and bias are (groups, 1, width): `vmap` makes
// more than one group. Without the attribute `centre` the mean counts as 0, which gives RMS norm.
#pragma once

#include "../lines.h"

namespace jaxnets {
namespace {

// Calls f(block, x, group, chunk) for every block; one chunk's blocks come in order, on one thread.
template <class F>
void for_chunks(const Call& call, const F& f) {
  const Array& array = call.operands[0];
  const Index rows = array.dims[1], width = array.dims[2];
  const Index chunk_rows = call.number("chunk_rows"), chunks = ceil_div(rows, chunk_rows);
  const Index lines = lesser<Index>(chunk_rows, kSeveralPasses.lines(width));
  Floats(array).visit([&](const auto* x) {
    distribute(call, array.dims[0] * chunks, ceil_div(chunk_rows, lines), lines * width,
               [&](Index chunk, const Call* shared) {
                 const Index group = chunk / chunks, begin = chunk % chunks * chunk_rows;
                 const Index end = lesser(rows, begin + chunk_rows);
                 for (Index r = begin; r < end; r += lines) {
                   f(row_block(call, kSeveralPasses, group * rows + r, lesser(lines, end - r),
                               width, shared),
                     x, group, chunk);
                 }
               });
  });
}

template <class B>
Stat zeros(const B& block) {
  Stat out;
  for (Index r = 0; r < block.lines; r += kLanes) store(out.line + r, Vec{});
  return out;
}

template <class B, class F, class... Stats>
Stat average(const B& block, const F& f, const Stats&... stats) {
  return block.each([&](Vec total) { return total / float(block.length); },
                    block.reduce(Sum{}, f, stats...));
}

// The median of each row's first, middle and last elements: near the mean, even with an outlier.
template <class B, class T>
Stat median_of_three(const B& block, const T* x) {
  Stat out;
  store(out.line + (block.lines - 1) / kLanes * kLanes, Vec{});
  for (Index r = 0, n = block.length; r < block.lines; ++r) {
    const T* row = x + (block.first_line + r) * n;
    const float a = scalar(row[0]), b = scalar(row[n / 2]), c = scalar(row[n - 1]);
    out.line[r] = greater(lesser(a, b), lesser(greater(a, b), c));
  }
  return out;
}

// The mean is kept as origin + rest, so that a large offset costs no digits. `gain` is the inverse
// standard deviation.
struct Moments {
  template <class B, class T>
  Moments(const B& block, const T* x, float eps, bool centre)
      : origin(centre ? median_of_three(block, x) : zeros(block)),
        rest(centre
                 ? average(
                       block, [=](auto at, Vec origin) JN_LAMBDA { return at(x) - origin; }, origin)
                 : zeros(block)),
        gain(block.each([=](Vec variance) { return 1.0f / sqrt(variance + eps); },
                        average(
                            block,
                            [=](auto at, Vec origin, Vec rest) JN_LAMBDA {
                              const Vec centred = (at(x) - origin) - rest;
                              return centred * centred;
                            },
                            origin, rest))) {}

  const Stat origin, rest, gain;
};

// (x, scale, bias) -> y
void layer_norm(const Call& call) {
  const float eps = call.number("eps");
  const bool centre = call.number("centre");
  for_chunks(call, [&](const auto& block, const auto* x, Index group, Index) {
    const float* scale = floats(call.operands[1]) + group * block.length;
    const float* bias = floats(call.operands[2]) + group * block.length;
    auto* y = data_like(x, call.results[0]);
    const Moments m(block, x, eps, centre);
    block.map(
        [=](auto at, Vec origin, Vec rest, Vec gain) JN_LAMBDA {
          at.prefetch(x);
          at.emit(y, ((at(x) - origin) - rest) * gain * at.in_row()(scale) + at.in_row()(bias));
        },
        m.origin, m.rest, m.gain);
  });
}

// (x, scale, g) -> dx, and dscale and dbias by chunk: (groups, chunks, width)
void layer_norm_backward(const Call& call) {
  const float eps = call.number("eps");
  const bool centre = call.number("centre");
  const Index rows = call.operands[0].dims[1], chunk_rows = call.number("chunk_rows");
  for_chunks(call, [&](const auto& block, const auto* x, Index group, Index chunk) {
    const Index width = block.length;
    const float* scale = floats(call.operands[1]) + group * width;
    const auto* g = data_like(x, call.operands[2]);
    auto* dx = data_like(x, call.results[0]);
    float* dscale = floats(call.results[1]) + chunk * width;
    float* dbias = floats(call.results[2]) + chunk * width;
    if ((block.first_line - group * rows) % chunk_rows == 0) {
      std::memset(dscale, 0, width * sizeof(float));
      std::memset(dbias, 0, width * sizeof(float));
    }
    const Moments m(block, x, eps, centre);
    const Stat shift = average(block, [=](auto at) JN_LAMBDA {
      at.prepare(dx);
      const auto row = at.in_row();
      const Vec gradient = at(g);
      row.set(dbias, row(dbias) + gradient);
      return gradient * row(scale);
    });
    const Stat slope = average(
        block,
        [=](auto at, Vec origin, Vec rest, Vec gain) JN_LAMBDA {
          at.prefetch(g);
          const auto row = at.in_row();
          const Vec product = at(g) * (((at(x) - origin) - rest) * gain);
          row.set(dscale, row(dscale) + product);
          return product * row(scale);
        },
        m.origin, m.rest, m.gain);
    block.map(
        [=](auto at, Vec origin, Vec rest, Vec gain, Vec shift, Vec slope) JN_LAMBDA {
          at.prefetch(x);
          const Vec normal = ((at(x) - origin) - rest) * gain;
          at.emit(dx, (at(g) * at.in_row()(scale) - shift - normal * slope) * gain);
        },
        m.origin, m.rest, m.gain, centre ? shift : zeros(block), slope);
  });
}

}  // namespace
}  // namespace jaxnets
