// One dense layer's product with its bias, or the gradient at its input, in float32.
//
// A worker packs a band of columns that fits its core's own cache, and streams rows past it. The
// pieces are small, because XLA may run another op beside this one and a thread may join late.
#pragma once

#include "../matrix.h"
#include "../threads.h"

namespace jaxnets {
namespace {

// (x, weight, bias?) -> y, each with a first axis of groups. With the attribute "transposed" the
// weight is (groups, outputs, inputs), and there is no bias.
void dense(const Call& call) {
  constexpr Index kCached = 1 << 16, kSlab = 8 * kTileRows;
  const Array &x = call.operands[0], &y = call.results[0];
  const Index groups = x.dims[0], rows = x.dims[1], depth = x.dims[2], outputs = y.dims[2];
  const bool transposed = call.number("transposed");
  const Index strips = ceil_div<Index>(outputs, kStrip);
  const Index bands = ceil_div(strips, greater<Index>(4, kCached / (depth * kStrip)));
  const Index slabs = ceil_div(rows, kSlab);
  const Index pieces = groups * bands * slabs, widest = ceil_div(strips, bands) * kStrip;
  const Index workers = count_workers(call, pieces, y.elements * depth);
  const Index packed = Matrix::floats(depth, widest), room = packed + kTileRows * padded(widest);
  float* const scratch = call.scratch(workers * room);
  Index* const held = reinterpret_cast<Index*>(call.scratch(2 * workers));  // each worker's band
  std::memset(held, -1, workers * sizeof(Index));

  share_out(call, workers, pieces, [&](Index worker, Index piece) {
    const Index part = piece / slabs, group = part / bands, band = part % bands;
    const Index column = strips * band / bands * kStrip;
    const Index width = lesser(outputs, strips * (band + 1) / bands * kStrip) - column;
    const Matrix matrix(depth, width, scratch + worker * room);
    if (held[worker] != part) {
      const float* weight = floats(call.operands[1]) + group * depth * outputs;
      const float* bias = floats(call.operands[2]);
      transposed
          ? matrix.pack_transposed({weight + column * depth, depth})
          : matrix.pack({weight + column, outputs}, bias ? bias + group * outputs + column : bias);
      held[worker] = part;
    }
    const RowsOf<const float> in{floats(x) + group * rows * depth, depth};
    const RowsOf<float> out{floats(y) + group * rows * outputs + column, outputs};
    const RowsOf<float> spare{scratch + worker * room + packed, padded(widest)};
    const Index begin = piece % slabs * kSlab, end = lesser(rows, begin + kSlab);
    for (Index row = begin; row < end; row += kTileRows) {
      const Index count = lesser<Index>(kTileRows, end - row);
      matrix.multiply_into(out.from(row), false, in.from(row), count, spare);
    }
  });
}

}  // namespace
}  // namespace jaxnets
