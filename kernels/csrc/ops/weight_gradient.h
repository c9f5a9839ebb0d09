// The gradient of a dense layer's weights, x^T g, in float32. XLA would first transpose g.
//
// A piece of work is a rectangle of the result. It packs g a block at a time, which then stays in
// cache while x goes by. A small result is also cut into runs of rows, which are added at the end;
// those depend on the shape alone, and so does the rounding.
#pragma once

#include "../matrix.h"
#include "../threads.h"

namespace jaxnets {
namespace {

// (g, x) -> (groups, inputs, outputs), from (groups, rows, outputs) and (groups, rows, inputs)
void weight_gradient(const Call& call) {
  constexpr Index kDepth = 256, kBand = 256, kHeight = 48, kMostRuns = 8, kLarge = 1 << 16;
  const Array &g = call.operands[0], &x = call.operands[1];
  const Index groups = g.dims[0], rows = g.dims[1], outputs = g.dims[2], inputs = x.dims[2];
  const Index bands = ceil_div(outputs, kBand), size = inputs * outputs;
  const Index band = ceil_div<Index>(outputs, bands * 16) * 16;
  const Index runs =
      lesser(lesser(kMostRuns, ceil_div(kLarge, groups * size)), ceil_div(rows, kDepth));
  const Index wanted = ceil_div<Index>(2 * call.threads(), groups * bands * runs);
  const Index slabs = lesser(wanted, ceil_div<Index>(inputs, 128));
  const Index pieces = groups * bands * runs * slabs;
  const Index workers = count_workers(call, pieces, g.elements * inputs);
  float* const result = floats(call.results[0]);
  float* const partial = call.scratch((runs - 1) * groups * size);
  const auto total = [&](Index run) { return run ? partial + (run - 1) * groups * size : result; };

  const Index packed = Matrix::floats(lesser(rows, kDepth), band);
  const Index room = packed + kHeight * (kDepth + padded(band));
  float* const scratch = call.scratch(workers * room);
  share_out(call, workers, pieces, [&](Index worker, Index piece) {
    const Index slab = piece % slabs, part = piece / slabs;
    const Index group = part / runs / bands, run = part / bands % runs;
    const Index column = part % bands * band, width = lesser(band, outputs - column);
    const Index bottom = inputs * (slab + 1) / slabs;
    const RowsOf<float> left{scratch + worker * room + packed, kHeight};
    const RowsOf<float> product{left[kDepth], padded(band)};
    const Index first = group * rows + rows * run / runs;
    const Index last = group * rows + rows * (run + 1) / runs;
    for (Index row = first; row < last && width > 0; row += kDepth) {
      const Matrix block(lesser(kDepth, last - row), width, scratch + worker * room);
      block.pack({floats(g) + row * outputs + column, outputs}, nullptr);
      for (Index top = inputs * slab / slabs; top < bottom; top += kHeight) {
        const Index height = lesser(kHeight, bottom - top);
        for (Index k = 0; k < block.depth; ++k) {
          const float* source = floats(x) + (row + k) * inputs + top;
          copy(source, left[k], height);
          for (Index i = 0; i <= kHeight; i += 16) __builtin_prefetch(source + 8 * inputs + i);
        }
        const RowsOf<float> sums{total(run) + group * size + top * outputs + column, outputs};
        block.multiply_into(sums, row > first, ColumnsOf{left.data, kHeight}, height, product);
      }
    }
  });
  for (Index run = 1; run < runs; ++run) add(total(run), result, groups * size);
}

}  // namespace
}  // namespace jaxnets
