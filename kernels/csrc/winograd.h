// 3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): a tile of 4x4 outputs takes 36
// multiplications for each pair of channels, in place of 144.
//
//   y = A' [(G w G') * (B' x B)] A
//
// Summed over the input channels, each of the 36 elementwise products is a matrix product of tiles
// by weights. The transforms evaluate polynomials at 0, +-5/8, +-3/2 and infinity, which gives a
// quarter of the rounding error of the usual 0, +-1 and +-2.
//
// What an outlier would spoil is then summed directly; `winograd_tiles.h` finds it.
#pragma once

#include "epilogue.h"
#include "winograd_tiles.h"

namespace jaxnets {
namespace {
namespace winograd {

constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
// The denominators of Lagrange's polynomials for 0, +-kA and +-kB.
constexpr float kAt0 = 1 / (kAA * kBB), kAtA = 0.5f / (kAA * (kAA - kBB)),
                kAtB = 0.5f / (kBB * (kBB - kAA));

// Each of the next three structs applies one of the matrices to one axis of a tile.

struct FromInput {  // B'
  static constexpr int kIn = kSide, kOut = kSide;
  static JN_INLINE void apply(const Vec* x, Vec* out) {
    const Vec even_a = x[4] - kBB * x[2], odd_a = x[3] - kBB * x[1];
    const Vec even_b = x[4] - kAA * x[2], odd_b = x[3] - kAA * x[1];
    out[0] = x[4] - (kAA + kBB) * x[2] + (kAA * kBB) * x[0];
    out[1] = even_a + kA * odd_a, out[2] = even_a - kA * odd_a;
    out[3] = even_b + kB * odd_b, out[4] = even_b - kB * odd_b;
    out[5] = x[5] - (kAA + kBB) * x[3] + (kAA * kBB) * x[1];
  }
};

struct FromWeights {  // G
  static constexpr int kIn = kTaps, kOut = kSide;
  static JN_INLINE void apply(const Vec* w, Vec* out) {
    const Vec even_a = kAtA * w[0] + (kAtA * kAA) * w[2];
    const Vec even_b = kAtB * w[0] + (kAtB * kBB) * w[2];
    out[0] = kAt0 * w[0];
    out[1] = even_a + (kAtA * kA) * w[1], out[2] = even_a - (kAtA * kA) * w[1];
    out[3] = even_b + (kAtB * kB) * w[1], out[4] = even_b - (kAtB * kB) * w[1];
    out[5] = w[2];
  }
};

struct ToOutput {  // A'
  static constexpr int kIn = kSide, kOut = kOutputs;
  static JN_INLINE void apply(const Vec* m, Vec* y) {
    const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = kA * odd_a + kB * odd_b;
    y[2] = kAA * even_a + kBB * even_b;
    y[3] = m[5] + (kAA * kA) * odd_a + (kBB * kB) * odd_b;
  }
};

// Transforms both axes of a square of vectors: get(i) reads it, and put(i, v) takes the result,
// each in row-major order. If it is given, watch(column) sees each column after the first pass.
template <class T, class Get, class Put, class... Watch>
JN_INLINE void transform(const Get& get, const Put& put, const Watch&... watch) {
  Vec half[T::kOut][T::kIn];
  repeat<T::kIn>([&](int column) JN_LAMBDA {
    Vec in[T::kIn], out[T::kOut];
    repeat<T::kIn>([&](int row) JN_LAMBDA { in[row] = get(row * T::kIn + column); });
    T::apply(in, out);
    (watch(out), ...);
    repeat<T::kOut>([&](int row) JN_LAMBDA { half[row][column] = out[row]; });
  });
  repeat<T::kOut>([&](int row) JN_LAMBDA {
    Vec out[T::kOut];
    T::apply(half[row], out);
    repeat<T::kOut>([&](int column) JN_LAMBDA { put(row * T::kOut + column, out[column]); });
  });
}

// A matrix for each of the 36 points, which can be viewed as row-major or as packed.
struct PointMatrices {
  PointMatrices(Index rows, Index width)
      : rows(rows),
        width(width),
        step(padded(greater(rows * padded(width), Matrix::floats(rows, width)))) {}

  Index floats() const { return kPoints * step; }
  PointMatrices at(float* storage) const {
    PointMatrices placed = *this;
    return placed.data = storage, placed;
  }
  RowsOf<float> plain(int point) const { return {data + point * step, padded(width)}; }
  Matrix packed(int point) const { return Matrix(rows, width, data + point * step); }

  Index rows, width, step;
  float* data;
};

// Transforming the weights costs as much as multiplying a few tiles by them. `Tile` needs every
// window to reach into the image.
inline bool is_faster(const Windows& w, Index groups) {
  const auto fits = [](Axis a) {
    return a.taps == kTaps && a.stride * a.dilation * a.spread == 1 && a.before < kTaps &&
           a.outputs <= a.before + a.inputs;
  };
  const Index narrower = lesser(w.inputs, w.outputs);
  return fits(w.down) && fits(w.across) && groups == 1 && narrower >= 16 &&
         (Tiling(w).count() + 6) * kPoints * 3 < w.pixels() * w.taps() * 2;
}

// Row r of `out` gets the channels of tile `tiles.begin + r`, and exceptions[r] describes them.
__attribute__((noinline)) void transform_inputs(const Tiling& tiling, Range tiles, Pixels& x,
                                                PointMatrices out, Guard guard,
                                                Exceptions* exceptions) {
  for (Index r = 0; r < tiles.size(); ++r) {
    const Tile tile = tiling.inputs(tiles.begin + r, x);
    Vec peak{};
    for_vectors(x.channels, [&](auto at) JN_LAMBDA {
      float* to = opaque(out.plain(0)[r] + at.offset);
      // A column's first and last values together draw on all its pixels, so their peak is about
      // the tile's, at a third of the cost.
      transform<FromInput>([&](int i) JN_LAMBDA { return at(tile.pixels[i]); },
                           [&](int, Vec v) JN_LAMBDA { store(to, v), to += out.step; },
                           [&](const Vec* column) JN_LAMBDA {
                             Peak::include(peak, column[0]), Peak::include(peak, column[kSide - 1]);
                             pin_to_register(peak);
                           });
    });
    exceptions[r] = tile.exceptions(guard, combine_lanes<Peak>(peak), x.channels);
  }
}

// Transforms packed weights that have a row for each tap of each input channel.
__attribute__((noinline)) void transform_weights(Matrix weights, Range inputs, Range outputs,
                                                 PointMatrices out) {
  const Index tap_step = weights.depth / (kTaps * kTaps) * kStrip;
  for (Index strip = 0; strip < outputs.size(); strip += kStrip) {
    for (Index k = 0; k < inputs.size(); ++k) {
      for (Index j = strip; j < lesser(strip + kStrip, outputs.size()); j += kLanes) {
        const float* from = opaque(weights.element(inputs.begin + k, outputs.begin + j));
        float* to = opaque(out.packed(0).element(k, j));
        transform<FromWeights>([&](int i) JN_LAMBDA { return load(from + i * tap_step); },
                               [&](int, Vec v) JN_LAMBDA { store(to, v), to += out.step; });
      }
    }
  }
}

// Fetches one of `kPoints` shares of what `transform_weights` will read, so that the transform,
// which has too little arithmetic to hide the wait, finds it in cache.
inline void prefetch_weights(Matrix weights, Range inputs, Range outputs, int share) {
  constexpr int kShares = kPoints / (kTaps * kTaps);  // of a tap
  const Index top = share / kShares * (weights.depth / (kTaps * kTaps));
  const Range own = inputs.part(share % kShares, kShares);
  for (Index j = outputs.begin; j < outputs.end; j += kStrip) {
    for (Index k = own.begin; k < own.end; ++k) __builtin_prefetch(weights.element(top + k, j));
  }
}

// The last stages of a block of tiles in a band of output channels. Outputs that are to be pooled
// first take the place of their tile's first 16 sums.
struct Outputs {
  const Tiling& tiling;
  const Epilogue& epilogue;
  Range tiles, channels;
  PointMatrices sums;
  float* y;

  // `spare` takes the outputs that lie beyond the image.
  __attribute__((noinline)) void transform_sums(float* spare) const {
    const Index step = sums.step;
    for (Index r = 0; r < tiles.size(); ++r) {
      float* pixels[kWindows];
      const float* residuals[kWindows];
      const auto run = [&](const auto& finish) JN_LAMBDA {
        for_vectors(channels.size(), [&](auto at) JN_LAMBDA {
          const float* from = opaque(sums.plain(0)[r] + at.offset);
          const auto f = epilogue.begin(at, channels.begin);
          transform<ToOutput>([&](int i) JN_LAMBDA { return load(from + i * step); },
                              [&](int i, Vec v)
                                  JN_LAMBDA { at.set(pixels[i], finish(f, v, at, i)); });
        });
      };
      if (epilogue.pooled > 1) {
        repeat<kWindows>([&](int i) JN_LAMBDA { pixels[i] = sums.plain(i)[r]; });
      } else {
        tiling.outputs(tiles.begin + r, y + channels.begin, spare, pixels);
      }
      if (const float* const residual = epilogue.residual_of(y + channels.begin)) {
        tiling.outputs<const float>(tiles.begin + r, residual, spare, residuals);
        run([&](auto f, Vec v, auto at, int i) JN_LAMBDA { return f(v, at(residuals[i])); });
      } else {
        run([](auto f, Vec v, auto, int) JN_LAMBDA { return f(v); });
      }
      epilogue.finish(pixels, kWindows, channels.size());
    }
  }

  // Computes the tiles' exceptions again, as direct sums. `windows` has room for the windows of two
  // tiles, which are gathered there so that they share a pass over the weights.
  __attribute__((noinline)) void correct(const Exceptions* exceptions, Pixels& x,
                                         const Matrix& weights, float* windows) const {
    const Windows& w = tiling.w;
    Index sources[2 * kWindows], targets[2 * kWindows], blanks[kWindows], count = 0;
    float* const data = epilogue.pooled > 1 ? sums.data - channels.begin : y;
    const ListedRows<const float> in{windows, weights.depth, sources};
    const ListedRows<float> out{data, 1, targets}, blank{data, 1, blanks};
    const auto multiply = [&] {
      for (Index k = 0; k < weights.depth; k += w.inputs) {
        weights.rows(k, w.inputs)
            .multiply(in.from_column(k), count, out, channels.begin, channels.end, k > 0);
      }
      epilogue.apply(out, count, channels);
      count = 0;
    };
    for (Index r = 0; r < tiles.size(); ++r) {
      if (!exceptions[r].blank && !exceptions[r].swamped) continue;
      const auto target = [&, at = tiling.corner(tiles.begin + r)](int i) {
        if (epilogue.pooled > 1) return sums.plain(i)[r] - sums.data;
        return w.output_pixel(at.image, at.top + i / kOutputs, at.left + i % kOutputs) * w.outputs;
      };
      Index cleared = 0;
      for (uint32_t rest = exceptions[r].blank; rest; rest &= rest - 1, ++cleared) {
        blanks[cleared] = target(__builtin_ctz(rest));
        fill(blank[cleared] + channels.begin, channels.size(), 0);
      }
      epilogue.apply(blank, cleared, channels);
      if (!exceptions[r].swamped) continue;
      const Tile tile = tiling.inputs(tiles.begin + r, x);
      for (uint32_t rest = exceptions[r].swamped; rest; rest &= rest - 1, ++count) {
        sources[count] = count, targets[count] = target(__builtin_ctz(rest));
        tile.copy_window(__builtin_ctz(rest), w.inputs, windows + count * weights.depth);
      }
      if (count > kWindows) multiply();
    }
    if (count) multiply();
  }

  // The sides of a pooling window divide those of a tile.
  __attribute__((noinline)) void pool() const {
    const Windows w = tiling.w;
    const Index step = sums.step, result_row = w.across.outputs / w.across.pool * w.outputs;
    Index offsets[kWindows];
    for (Index i = 0; i < epilogue.pooled; ++i) {
      offsets[i] = (i / w.across.pool * kOutputs + i % w.across.pool) * step;
    }
    for (Index r = 0; r < tiles.size(); ++r) {
      const Tiling::Corner at = tiling.corner(tiles.begin + r);
      const Index height = lesser<Index>(kOutputs, w.down.outputs - at.top);
      const Index width = lesser<Index>(kOutputs, w.across.outputs - at.left);
      float* row = y + w.result_pixel(at.image, at.top, at.left) * w.outputs + channels.begin;
      for (Index i = 0; i < height; i += w.down.pool, row += result_row) {
        float* to = row;
        for (Index j = 0; j < width; j += w.across.pool, to += w.outputs) {
          const float* const first = sums.plain(i * kOutputs + j)[r];
          epilogue.pool([&](Index k) JN_LAMBDA { return first + offsets[k]; }, to, channels.size());
        }
      }
    }
  }
};

// A piece of work is a block of tiles by some bands of output channels, and stays in cache from its
// first transform to its last. Transformed weights are four times as large. So only small ones are
// transformed beforehand; large ones are transformed a block at a time, as each piece needs them.
inline void convolve(const Call& call, const Windows& w, Floats x, bool rounds,
                     const Matrix& weights, const Epilogue& epilogue, float* y) {
  // Processors with narrower tiles tend to have half the L2, so they get smaller blocks.
  constexpr bool kWide = kTileWidth >= 64;
  constexpr Index kBand = kWide ? 64 : 32, kDepth = 64, kFewestTiles = kWide ? 24 : 18;
  const Tiling tiling(w);
  const Guard guard = call.number("transposed") ? kForCotangents : kForInputs;
  const bool beforehand = w.inputs * w.outputs <= 128 * 128;
  const Index most =
      beforehand ? clamp(48 * kBand / (w.inputs + lesser(kBand, w.outputs)), kFewestTiles, 96) : 72;
  const Index bands = ceil_div(w.outputs, kBand), fewest = ceil_div(tiling.count(), most);
  const Index workers = count_workers(call, fewest * bands, w.pixels() * w.inputs * w.outputs * 3);
  const bool by_tiles = fewest >= (beforehand ? 1 : 2) * workers;
  const Index blocks = by_tiles ? round_up(fewest, workers) : fewest, parts = by_tiles ? 1 : bands;
  const Index height = ceil_div(tiling.count(), blocks), band = lesser(kBand, w.outputs);
  const Index depth = beforehand ? w.inputs : ceil_div(w.inputs, ceil_div(w.inputs, kDepth));
  const auto channels = [&](Index b) { return Range{b * band, lesser(w.outputs, (b + 1) * band)}; };

  const PointMatrices left(height, w.inputs), right(depth, band), sums(height, band);
  const Index worker_floats =
      left.floats() + sums.floats() + padded(band) + Pixels::copy_floats(w.inputs, rounds);
  float* const scratch = call.scratch(workers * worker_floats);
  float* const transformed = call.scratch((beforehand ? bands : workers) * right.floats());
  const float* const zeros = fill(call.scratch(w.inputs), w.inputs, 0);
  Index* const held = scratch_indices(call, workers);  // the block in each worker's `left`
  std::memset(held, -1, workers * sizeof(Index));
  auto* const all_exceptions =
      reinterpret_cast<Exceptions*>(call.scratch(workers * padded(height)));
  float* const windows = call.scratch(workers * 2 * kWindows * weights.depth);
  if (beforehand) {
    run_pieces(call, lesser(workers, bands), bands, [&](Index, Index b) {
      transform_weights(weights, {0, depth}, channels(b),
                        right.at(transformed + b * right.floats()));
    });
  }

  run_pieces(call, workers, blocks * parts, [&](Index worker, Index piece) {
    const Index block = piece / parts;
    const Range tiles = Range{0, tiling.count()}.part(block, blocks);
    if (!tiles.size()) return;
    const PointMatrices v = left.at(scratch + worker * worker_floats),
                        m = sums.at(v.data + v.floats());
    Exceptions* const exceptions = all_exceptions + worker * padded(height);
    float* const spare = m.data + m.floats();
    Pixels pixels{x, w.inputs, zeros, rounds ? spare + padded(band) : nullptr};
    if (held[worker] != block) transform_inputs(tiling, tiles, pixels, v, guard, exceptions);
    held[worker] = block;
    const Range own = Range{0, bands}.part(piece % parts, parts);
    for (Index b = own.begin; b < own.end; ++b) {
      const PointMatrices u = right.at(transformed + (beforehand ? b : worker) * right.floats());
      for (Index k = 0; k < w.inputs; k += depth) {
        const Range inputs{k, lesser(w.inputs, k + depth)};
        if (!beforehand) transform_weights(weights, inputs, channels(b), u);
        const bool is_last = inputs.end == w.inputs;
        const Range next = is_last ? Range{0, depth} : Range{k + depth, k + 2 * depth};
        for (int point = 0; point < kPoints; ++point) {
          if (!beforehand) prefetch_weights(weights, next, channels(b + is_last), point);
          u.packed(point)
              .rows(0, inputs.size())
              .multiply(RowsOf<const float>{v.plain(point).data + k, padded(w.inputs)},
                        tiles.size(), m.plain(point), 0, round_up(channels(b).size(), kLanes),
                        k > 0);
        }
      }
      const Outputs outputs{tiling, epilogue, tiles, channels(b), m, y};
      outputs.transform_sums(spare);
      outputs.correct(exceptions, pixels, weights, windows + worker * 2 * kWindows * weights.depth);
      if (epilogue.pooled > 1) outputs.pool();
    }
  });
}

}  // namespace winograd
}  // namespace
}  // namespace jaxnets
