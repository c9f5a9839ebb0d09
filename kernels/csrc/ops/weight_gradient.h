// The gradient of a dense layer's weights, x^T g. XLA would first transpose g.
//
// A piece of work is a rectangle of the result, up to 256 columns wide. It packs 256 rows of g at a
// time, which stay in cache while transposed blocks of 96 columns of x are multiplied by them. For
// a small result the rows are also cut into runs, whose partial sums are added at the end. The runs
// depend only on the shape and the mask, so the rounding does too.
#pragma once

#include "../gemm_bfloat16.h"

namespace jaxnets {
namespace {

// (g, x, mask?) -> (groups, inputs, outputs), from (groups, rows, outputs), (groups, rows, inputs)
// and booleans (groups, rows, 1). If the products round, g and x may be bfloat16.
void weight_gradient(const Call& call, bool rounds) {
  constexpr Index kDepth = 256 << kPairs, kBand = 256, kHeight = 96, kLarge = 1 << 16;
  const Array &g = call.operands[0], &x = call.operands[1];
  const Index groups = g.dims[0], rows = g.dims[1], outputs = g.dims[2], inputs = x.dims[2];
  const Index bands = ceil_div(outputs, kBand), size = inputs * outputs;
  const Index band = round_up(ceil_div(outputs, bands), kStrip);
  const Index runs =
      lesser(lesser(PartialSums::kPieces, ceil_div(kLarge, groups * size)), ceil_div(rows, kDepth));
  const Index wanted = ceil_div<Index>(4 * call.threads(), groups * bands * runs);
  const Index slabs = lesser(wanted, ceil_div<Index>(inputs, 192));
  const Index pieces = groups * bands * runs * slabs;
  const Index workers = count_workers(call, pieces, g.elements * inputs);
  const PartialSums totals(call, floats(call.results[0]), groups * size, runs);
  const auto* const mask = static_cast<const bool*>(call.operands[2].data);

  const Index packed = RoundingMatrix::floats(lesser(rows, kDepth), band),
              worker_floats = packed + kHeight * RoundedRows::stride(kDepth);
  float* const scratch = call.scratch(workers * worker_floats);
  run_pieces(call, workers, pieces, [&](Index worker, Index piece) {
    const Index slab = piece % slabs, part = piece / slabs;
    const Index group = part / runs / bands, run = part / bands % runs;
    const Index column = part % bands * band, width = lesser(band, outputs - column);
    const Index bottom = inputs * (slab + 1) / slabs;
    const RowsOf<float> left{scratch + worker * worker_floats + packed,
                             RoundedRows::stride(kDepth)};
    const Index last = group * rows + rows * (run + 1) / runs;
    Index row = group * rows + rows * run / runs, numbers[kDepth];
    for (bool adding = false; row < last && width > 0; adding = true) {
      Index depth = 0;
      for (; row < last && depth < kDepth; ++row)
        depth += list_rows(mask, row, row + 1, numbers + depth);
      const RoundingMatrix block(depth, width, scratch + worker * worker_floats, rounds);
      block.pack({Floats(g) + column, outputs, numbers});
      for (Index top = inputs * slab / slabs; top < bottom; top += kHeight) {
        const Index height = lesser(kHeight, bottom - top);
        float* const sums = totals.sums(run) + group * size + top * outputs + column;
        const auto transpose_block = [&](auto lines, Index count) JN_LAMBDA {
          transpose_rows(lines, count, height,
                         [=](Index i, Index k) JN_LAMBDA { return left[i] + k; });
        };
        if (kPairs || rounds) {
          with_lines({Floats(x) + top, inputs, numbers}, depth, transpose_block);
        } else {
          transpose_block(ListedRows<float>{floats(x) + top, inputs, numbers}, depth);
        }
        block.words.multiply(Matrix::Left{left.data, left.stride, kInOrder.numbers}, height,
                             ListedRows<float>{sums, outputs, kInOrder.numbers}, 0, width, adding);
      }
    }
  });
  totals.add_up();
}

}  // namespace
}  // namespace jaxnets
