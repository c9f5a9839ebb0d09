// A sequence of dense layers, scalings and activations. A block of up to 48 rows goes
// through all of them in two small buffers, so only the first input and the last output leave the
// cache.
#pragma once

#include "../activations.h"
#include "../gemm_bfloat16.h"

namespace jaxnets {
namespace {

// A step's weights follow those of the step before, in whole strips. kDense has a packed matrix, of
// bfloat16 in the kernel that rounds, and then its bias. kScale has rows of offsets, factors and
// shifts, and an activation has its slope. kRound, which rounds to bfloat16, has none.
struct Step {
  enum : int32_t { kDense = -1, kScale = -2, kRound = -3 };
  int32_t kind, width;

  Index matrix_floats(Index inputs, bool rounds) const {
    return rounds ? format::Bfloat16::words(inputs, width) : Matrix::floats(inputs, width);
  }
  Index floats(Index inputs, bool rounds) const {
    if (kind == kDense) return matrix_floats(inputs, rounds) + round_up(width, kStrip);
    return kind == kScale ? 3 * round_up(width, kStrip) : kind == kRound ? 0 : kStrip;
  }
};

constexpr Index kCachedWeights = 1 << 16;  // weights that stay in a core's own cache

template <class F>
JN_INLINE void map_rows(RowsOf<const float> from, RowsOf<float> to, Index rows, Index width,
                        const F& f) {
  for (Index r = 0; r < rows; ++r) {
    const float* source = from[r];
    float* target = to[r];
    for_vectors(width, [&](auto at) JN_LAMBDA { at.set(target, f(at, at(source))); });
  }
}

// `rounded` has room for a block of `RoundedRows`, or is null if the products do not round.
void run_block(const Step* step, const Step* end, float* weights, RowsOf<const float> x,
               RowsOf<float> y, Index rows, float* buffer, float* other, float* rounded) {
  const bool rounds = kPairs || rounded;
  for (Index width = x.stride; step < end;
       weights += step->floats(width, rounds), width = step++->width) {
    // The buffers are padded to whole vectors; only `y` is not.
    const bool last = step + 1 == end;
    const Index whole = round_up(step->width, kLanes);
    RowsOf<float> to{buffer, padded(step->width)};
    if (step->kind == Step::kDense) {
      const float* const bias = weights + step->matrix_floats(width, rounds);
      const Matrix matrix = Matrix(width, step->width, weights).with_bias(bias);
      if (rounds) {
        const RoundedRows left(width, rounded);
        left.fill(x, rows);
        to = last ? y : to;
        Bfloat16Matrix(width, last ? step->width : whole, weights, bias)
            .multiply_block(left, rows, {to.data, to.stride, kInOrder.numbers});
      } else if (last && whole == step->width && width * whole <= kCachedWeights) {
        // Writes whole rows in order, so that memory sees only a few streams of stores.
        for (Index r = 0; r < rows; r += kTileRows) {
          matrix.multiply(x.from(r), lesser<Index>(kTileRows, rows - r), y.from(r), 0, whole);
        }
      } else {
        matrix.multiply(x, rows, to, 0, whole);
        for (Index r = 0; last && r < rows; ++r) copy(to[r], y[r], step->width);
      }
    } else {
      const Index span = last || x.stride < whole ? width : whole;
      to = last ? y : to;
      if (step->kind == Step::kScale) {
        const RowsOf<float> row{weights, step->floats(width, rounds) / 3};
        map_rows(x, to, rows, span, [=](auto at, Vec v) JN_LAMBDA {
          return (v - at(row[0])) * at(row[1]) + at(row[2]);
        });
      } else if (step->kind == Step::kRound) {
        map_rows(x, to, rows, span, [](auto, Vec v) JN_LAMBDA { return round_to_bfloat16(v); });
      } else {
        with_activation(step->kind, weights[0], [&](auto f) JN_LAMBDA {
          map_rows(x, to, rows, span, [=](auto, Vec v) JN_LAMBDA { return f(v); });
        });
      }
    }
    x = to;
    buffer = other;
    other = to.data;
  }
}

// (x, program, weights) -> y. x is (groups, rows, inputs), and each group has its own weights.
void dense_stack(const Call& call, bool rounds) {
  const Array &x = call.operands[0], &y = call.results[0];
  const auto* steps = static_cast<const Step*>(call.operands[1].data);
  const Step* end = steps + call.operands[1].dims[0];
  Index size = 0, widest = 0, width = x.dims[2];
  for (const Step* step = steps; step < end; width = step++->width) {
    size += step->floats(width, rounds);
    widest = greater<Index>(widest, step->width);
  }
  // Large weights come from a slower cache, so a block has more rows to amortise each read.
  const Index groups = x.dims[0], rows = x.dims[1], most = size <= kCachedWeights ? 24 : 48;
  const Index workers = count_workers(call, groups * rows, groups * rows * size);
  const Index height =
      lesser(most, ceil_div(groups * rows, ceil_div(groups * rows, most * workers) * workers));
  const Index blocks = ceil_div(rows, height), buffer_floats = height * padded(widest);
  const Index rounded_floats = rounds * height * RoundedRows::stride(greater(widest, x.dims[2]));
  const Index worker_floats = 2 * buffer_floats + rounded_floats;
  float* const scratch = call.scratch(workers * worker_floats);
  run_pieces(call, workers, groups * blocks, [&](Index worker, Index piece) {
    const Index group = piece / blocks, row = piece % blocks * height, first = group * rows + row;
    float* buffer = scratch + worker * worker_floats;
    run_block(steps, end, floats(call.operands[2]) + group * size,
              RowsOf<const float>{floats(x), x.dims[2]}.from(first),
              RowsOf<float>{floats(y), y.dims[2]}.from(first), lesser(height, rows - row), buffer,
              buffer + buffer_floats, rounds ? buffer + 2 * buffer_floats : nullptr);
  });
}

}  // namespace
}  // namespace jaxnets
