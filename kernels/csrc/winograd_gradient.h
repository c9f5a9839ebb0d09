// The weight's gradient by the algorithm of `winograd.h`, transposed:
//
//   G' [sum over tiles of (B' x B) * (A g A')] G
//
// A piece of work is a square of 64 input by 64 output channels, over one run of the tiles, which
// it transforms and multiplies 36 at a time.
#pragma once

#include "winograd.h"

namespace jaxnets {
namespace {
namespace winograd {

struct FromCotangent {  // A
  static constexpr int kIn = kOutputs, kOut = kSide;
  static JN_INLINE void apply(const Vec* g, Vec* out) {
    const Vec even_a = g[0] + kAA * g[2], odd_a = g[1] + kAA * g[3];
    const Vec even_b = g[0] + kBB * g[2], odd_b = g[1] + kBB * g[3];
    out[0] = g[0];
    out[1] = even_a + kA * odd_a, out[2] = even_a - kA * odd_a;
    out[3] = even_b + kB * odd_b, out[4] = even_b - kB * odd_b;
    out[5] = g[3];
  }
};

struct ToWeightGradient {  // G'
  static constexpr int kIn = kSide, kOut = kTaps;
  static JN_INLINE void apply(const Vec* m, Vec* w) {
    const Vec even_a = kAtA * (m[1] + m[2]), even_b = kAtB * (m[3] + m[4]);
    w[0] = kAt0 * m[0] + even_a + even_b;
    w[1] = (kAtA * kA) * (m[1] - m[2]) + (kAtB * kB) * (m[3] - m[4]);
    w[2] = m[5] + kAA * even_a + kBB * even_b;
  }
};

// The part of a square of the weight's gradient that is summed directly, a tile at a time.
class DirectGradient {
 public:
  DirectGradient(Index inputs, Index outputs, float* storage)
      : rows_(kTaps * kTaps * inputs),
        inputs_(inputs),
        g_(kWindows, outputs, storage),
        sums_{storage + Matrix::floats(kWindows, outputs), padded(outputs)},
        windows_(sums_[rows_]) {}

  static Index floats(Index inputs, Index outputs) {
    return Matrix::floats(kWindows, outputs) +
           kTaps * kTaps * inputs * (padded(outputs) + kWindows);
  }

  // `g` lists the 4x4 pixels of the tile's cotangent.
  __attribute__((noinline)) void include(const Tile& tile, const float* const* g) {
    const float* inside[kWindows];
    Index count = 0;
    for (int i = 0; i < kWindows; ++i) {
      if (i / kOutputs >= tile.height || i % kOutputs >= tile.width) continue;
      tile.copy_window(i, inputs_, windows_ + count * rows_);
      inside[count++] = g[i];
    }
    const Matrix right = g_.rows(0, count);
    right.pack(inside);
    right.multiply(ColumnsOf{windows_, rows_}, rows_, sums_, 0, g_.whole_width(), is_used_);
    is_used_ = true;
  }

  // Adds the sums of one input channel to its row of each tap.
  void add_to(Index input, float* row, Index tap_step) const {
    for (int tap = 0; is_used_ && tap < kTaps * kTaps; ++tap) {
      add(sums_[tap * inputs_ + input], row + tap * tap_step, g_.width);
    }
  }

 private:
  const Index rows_, inputs_;
  const Matrix g_;
  const RowsOf<float> sums_;
  float* const windows_;
  bool is_used_ = false;
};

inline void weight_gradient(const Call& call, const Windows& w, Floats x, Floats g, bool rounds,
                            float* result) {
  constexpr Index kSquare = 64, kBlock = 36;
  const Tiling tiling(w);
  const Index slabs = ceil_div(w.inputs, kSquare), bands = ceil_div(w.outputs, kSquare);
  const Index height = lesser(kSquare, w.inputs), band = lesser(kSquare, w.outputs);
  const PartialSums runs(
      call, result, w.taps() * w.inputs * w.outputs,
      lesser(ceil_div(PartialSums::kPieces, slabs * bands), ceil_div(tiling.count(), 2 * kBlock)));
  const Index pieces = runs.count * slabs * bands;
  const Index workers = count_workers(call, pieces, w.pixels() * w.inputs * w.outputs * 3);

  const Index depth = lesser(kBlock, tiling.count());
  const PointMatrices left(depth, height), right(depth, band), sums(height, band);
  const Index copy_floats = Pixels::copy_floats(kSquare, rounds);
  const Index worker_floats = 2 * copy_floats + left.floats() + right.floats() + sums.floats() +
                              DirectGradient::floats(height, band);
  float* const scratch = call.scratch(workers * worker_floats);
  const float* const zeros = fill(call.scratch(kSquare), kSquare, 0);

  run_pieces(call, workers, pieces, [&](Index worker, Index piece) {
    const Index run = piece / bands / slabs, top = piece / bands % slabs * height;
    const Index column = piece % bands * band;
    const Range inputs{top, lesser(w.inputs, top + height)};
    const Index width = lesser(band, w.outputs - column);
    float* const copies = scratch + worker * worker_floats;
    Pixels own_x{x + top, inputs.size(), zeros, rounds ? copies : nullptr};
    Pixels own_g{g + column, width, zeros, rounds ? copies + copy_floats : nullptr};
    const PointMatrices v = left.at(copies + 2 * copy_floats), u = right.at(v.data + v.floats());
    const PointMatrices m = sums.at(u.data + u.floats());
    DirectGradient direct(inputs.size(), width, m.data + m.floats());
    const Range all = Range{0, tiling.count()}.part(run, runs.count);
    const Index blocks = ceil_div(all.size(), kBlock);
    for (Index block = 0; block < blocks; ++block) {
      const Range tiles = all.part(block, blocks);
      Exceptions exceptions[kBlock];
      transform_inputs(tiling, tiles, own_x, v, kForInputs, exceptions);
      for (Index r = 0; r < tiles.size(); ++r) {
        const float* pixels[kWindows];
        tiling.outputs(tiles.begin + r, own_g, pixels);
        for_vectors(width, [&](auto at) JN_LAMBDA {
          float* to = opaque(u.packed(0).element(r, at.offset));
          transform<FromCotangent>([&](int i) JN_LAMBDA { return at(pixels[i]); },
                                   [&](int, Vec value)
                                       JN_LAMBDA { store(to, value), to += u.step; });
        });
        if (!spoils_gradient(exceptions[r], pixels, width)) continue;
        direct.include(tiling.inputs(tiles.begin + r, own_x), pixels);
        for (int point = 0; point < kPoints; ++point) {
          fill(v.plain(point)[r], inputs.size(), 0);
          u.packed(point).clear_row(r);
        }
      }
      for (int point = 0; point < kPoints; ++point) {
        u.packed(point)
            .rows(0, tiles.size())
            .multiply(ColumnsOf{v.plain(point).data, padded(height)}, inputs.size(), m.plain(point),
                      0, round_up(width, kLanes), block > 0);
      }
    }
    const Index tap_step = w.inputs * w.outputs;
    for (Index r = 0; r < inputs.size(); ++r) {
      float* const to = runs.sums(run) + (top + r) * w.outputs + column;
      for_vectors(width, [&](auto at) JN_LAMBDA {
        const float* from = opaque(m.plain(0)[r] + at.offset);
        transform<ToWeightGradient>([&](int i) JN_LAMBDA { return load(from + i * m.step); },
                                    [&](int i, Vec value)
                                        JN_LAMBDA { at.set(to + i * tap_step, value); });
      });
      direct.add_to(r, to, tap_step);
    }
  });
  runs.add_up();
}

}  // namespace winograd
}  // namespace
}  // namespace jaxnets
