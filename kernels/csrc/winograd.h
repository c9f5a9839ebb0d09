// 3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): a tile of 4x4 outputs takes 36
// multiplications for each pair of channels, in place of 144.
//
//   y = A' [(G w G') * (B' x B)] A
//
// Summed over the input channels, each of the 36 elementwise products is a matrix product of tiles
// by weights. The transforms evaluate polynomials at 0, +-5/8, +-3/2 and infinity, which gives a
// quarter of the rounding error of the usual 0, +-1 and +-2.
#pragma once

#include "epilogue.h"
#include "windows.h"

namespace jaxnets {
namespace {
namespace winograd {

constexpr int kTaps = 3, kOutputs = 4, kSide = 6, kPoints = kSide * kSide;
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
// The denominators of Lagrange's polynomials for 0, +-kA and +-kB.
constexpr float kAt0 = 1 / (kAA * kBB), kAtA = 0.5f / (kAA * (kAA - kBB)),
                kAtB = 0.5f / (kBB * (kBB - kAA));

// Each of the next five structs applies one of the matrices to one axis of a tile.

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

// Transforms both axes of a square of vectors: get(i) reads it, and put(i, v) takes the result,
// each in row-major order.
template <class T, class Get, class Put>
JN_INLINE void transform(const Get& get, const Put& put) {
  Vec half[T::kOut][T::kIn];
  repeat<T::kIn>([&](int column) JN_LAMBDA {
    Vec in[T::kIn], out[T::kOut];
    repeat<T::kIn>([&](int row) JN_LAMBDA { in[row] = get(row * T::kIn + column); });
    T::apply(in, out);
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
  Matrix packed(int point) const { return Matrix(rows, width, data + point * step).unbiased(); }

  Index rows, width, step;
  float* data;
};

// The tiles of a batch, numbered in row-major order.
class Tiling {
 public:
  explicit Tiling(const Windows& windows)
      : w(windows),
        down_(ceil_div<Index>(w.down.outputs, kOutputs)),
        across_(ceil_div<Index>(w.across.outputs, kOutputs)) {}

  Index count() const { return w.images * down_ * across_; }

  // Lists the 6x6 pixels that a tile reads, with `outside` for those in the padding.
  void inputs(Index tile, const float* x, const float* outside, const float** pixels) const {
    list<kSide>(tile, x, w.inputs, w.down.inputs, w.across.inputs, w.down.before, w.across.before,
                outside, pixels);
  }

  // Lists the 4x4 pixels that a tile writes, with `outside` for those beyond the image.
  template <class T>
  void outputs(Index tile, T* y, T* outside, T** pixels) const {
    list<kOutputs>(tile, y, w.outputs, w.down.outputs, w.across.outputs, 0, 0, outside, pixels);
  }

  const Windows w;

 private:
  template <int kSize, class T>
  JN_INLINE void list(uint32_t tile, T* data, Index channels, Index height, Index width,
                      Index above, Index before, T* outside, T** pixels) const {
    const Index image = tile / across_ / down_, top = tile / across_ % down_ * kOutputs - above;
    const Index left = tile % across_ * kOutputs - before;
    for (Index i = top; i < top + kSize; ++i) {
      const Index first = (image * height + i) * width;
      const uint64_t limit = i >= 0 && i < height ? width : 0;
      repeat<kSize>([&](int j) JN_LAMBDA {
        *pixels++ = uint64_t(left + j) < limit ? data + (first + left + j) * channels : outside;
      });
    }
  }

  const uint32_t down_, across_;
};

// Transforming the weights costs as much as multiplying a few tiles by them.
inline bool is_faster(const Windows& w, Index groups) {
  const auto fits = [](Axis a) { return a.taps == kTaps && a.stride * a.dilation * a.spread == 1; };
  const Index narrower = lesser(w.inputs, w.outputs);
  return fits(w.down) && fits(w.across) && groups == 1 && narrower >= 16 &&
         (Tiling(w).count() + 6) * kPoints * 3 < w.pixels() * w.taps() * 2;
}

// Row r of `out` gets these channels of tile `tiles.begin + r`.
__attribute__((noinline)) void transform_inputs(const Tiling& tiling, Range tiles, const float* x,
                                                const float* zeros, Range channels,
                                                PointMatrices out) {
  for (Index r = 0; r < tiles.size(); ++r) {
    const float* pixels[kPoints];
    tiling.inputs(tiles.begin + r, x + channels.begin, zeros, pixels);
    for_vectors(channels.size(), [&](auto at) JN_LAMBDA {
      float* to = opaque(out.plain(0)[r] + at.offset);
      transform<FromInput>([&](int i) JN_LAMBDA { return at(pixels[i]); },
                           [&](int, Vec v) JN_LAMBDA { store(to, v), to += out.step; });
    });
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

__attribute__((noinline)) void transform_outputs(const Tiling& tiling, Range tiles,
                                                 PointMatrices sums, Range channels,
                                                 const Epilogue& epilogue, float* y, float* spare) {
  for (Index r = 0; r < tiles.size(); ++r) {
    float* pixels[kOutputs * kOutputs];
    tiling.outputs(tiles.begin + r, y + channels.begin, spare, pixels);
    for_vectors(channels.size(), [&](auto at) JN_LAMBDA {
      const float* from = opaque(sums.plain(0)[r] + at.offset);
      const auto f = epilogue.begin(at, channels.begin);
      transform<ToOutput>([&](int i) JN_LAMBDA { return load(from + i * sums.step); },
                          [&](int i, Vec v) JN_LAMBDA { at.set(pixels[i], f(v)); });
    });
    for (float* pixel : pixels) epilogue.finish(pixel, channels.size());
  }
}

// A piece of work is a block of tiles by some bands of output channels, and stays in cache from its
// first transform to its last. Transformed weights are four times as large. So only small ones are
// transformed beforehand; large ones are transformed a block at a time, as each piece needs them.
inline void convolve(const Call& call, const Windows& w, const float* x, const Matrix& weights,
                     const Epilogue& epilogue, float* y) {
  constexpr Index kBand = 64, kDepth = 64;
  const Tiling tiling(w);
  const bool beforehand = w.inputs * w.outputs <= 128 * 128;
  const Index most = beforehand ? clamp(3072 / (w.inputs + lesser(kBand, w.outputs)), 24, 96) : 72;
  const Index bands = ceil_div(w.outputs, kBand), fewest = ceil_div(tiling.count(), most);
  const Index workers = count_workers(call, fewest * bands, w.pixels() * w.inputs * w.outputs * 3);
  const bool by_tiles = fewest >= (beforehand ? 1 : 2) * workers;
  const Index blocks = by_tiles ? round_up(fewest, workers) : fewest, parts = by_tiles ? 1 : bands;
  const Index height = ceil_div(tiling.count(), blocks), band = lesser(kBand, w.outputs);
  const Index depth = beforehand ? w.inputs : ceil_div(w.inputs, ceil_div(w.inputs, kDepth));
  const auto channels = [&](Index b) { return Range{b * band, lesser(w.outputs, (b + 1) * band)}; };

  const PointMatrices left(height, w.inputs), right(depth, band), sums(height, band);
  const Index worker_floats = left.floats() + sums.floats() + padded(band);
  float* const scratch = call.scratch(workers * worker_floats);
  float* const transformed = call.scratch((beforehand ? bands : workers) * right.floats());
  const float* const zeros = fill(call.scratch(w.inputs), w.inputs, 0);
  Index* const held = scratch_indices(call, workers);  // the block in each worker's `left`
  std::memset(held, -1, workers * sizeof(Index));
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
    if (held[worker] != block) transform_inputs(tiling, tiles, x, zeros, {0, w.inputs}, v);
    held[worker] = block;
    const Range own = Range{0, bands}.part(piece % parts, parts);
    for (Index b = own.begin; b < own.end; ++b) {
      const PointMatrices u = right.at(transformed + (beforehand ? b : worker) * right.floats());
      for (Index k = 0; k < w.inputs; k += depth) {
        const Range inputs{k, lesser(w.inputs, k + depth)};
        if (!beforehand) transform_weights(weights, inputs, channels(b), u);
        for (int point = 0; point < kPoints; ++point) {
          u.packed(point)
              .rows(0, inputs.size())
              .multiply(RowsOf<const float>{v.plain(point).data + k, padded(w.inputs)},
                        tiles.size(), m.plain(point), 0, round_up(channels(b).size(), kLanes),
                        k > 0);
        }
      }
      transform_outputs(tiling, tiles, m, channels(b), epilogue, y, m.data + m.floats());
    }
  });
}

// The same algorithm transposed: the gradient is G' [sum over tiles of (B' x B) * (A g A')] G.
//
// A piece of work is a square of input by output channels, over one run of the tiles.
inline void weight_gradient(const Call& call, const Windows& w, const float* x, const float* g,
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
  const Index worker_floats = left.floats() + right.floats() + sums.floats();
  float* const scratch = call.scratch(workers * worker_floats);
  const float* const zeros = fill(call.scratch(kSquare), kSquare, 0);

  run_pieces(call, workers, pieces, [&](Index worker, Index piece) {
    const Index run = piece / bands / slabs, top = piece / bands % slabs * height;
    const Index column = piece % bands * band;
    const Range inputs{top, lesser(w.inputs, top + height)};
    const Index width = lesser(band, w.outputs - column);
    const PointMatrices v = left.at(scratch + worker * worker_floats),
                        u = right.at(v.data + v.floats());
    const PointMatrices m = sums.at(u.data + u.floats());
    const Range all = Range{0, tiling.count()}.part(run, runs.count);
    const Index blocks = ceil_div(all.size(), kBlock);
    for (Index block = 0; block < blocks; ++block) {
      const Range tiles = all.part(block, blocks);
      transform_inputs(tiling, tiles, x, zeros, inputs, v);
      for (Index r = 0; r < tiles.size(); ++r) {
        const float* pixels[kOutputs * kOutputs];
        tiling.outputs(tiles.begin + r, g + column, zeros, pixels);
        for_vectors(width, [&](auto at) JN_LAMBDA {
          float* to = opaque(u.packed(0).element(r, at.offset));
          transform<FromCotangent>([&](int i) JN_LAMBDA { return at(pixels[i]); },
                                   [&](int, Vec value)
                                       JN_LAMBDA { store(to, value), to += u.step; });
        });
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
    }
  });
  runs.add_up();
}

}  // namespace winograd
}  // namespace
}  // namespace jaxnets
