// Convolution of long sequences with 3, 4 or 5 taps, by Winograd's F(4, 3), F(3, 4) or F(2, 5). All
// three read a tile of 6 steps, and take 6 multiplications for each pair of channels in place of
// 12, 12 and 10. They share the points of `winograd.h`, and its guard against outliers.
//
// A tile's steps are `dilation` apart, so that many tiles interleave to cover a stretch of outputs.
// A piece of work is about 48 tiles of one sequence, and stays in L2 from first to last.
#pragma once

#include "winograd.h"

namespace jaxnets {
namespace {
namespace winograd {

class Sequences {
 public:
  // A causal convolution is left out, so that not even its rounding depends on later steps.
  static bool is_faster(const Windows& w, Index groups) {
    const Axis a = w.down;
    const bool fits = w.is_sequence() && groups == 1 && a.taps >= 3 && a.taps <= 5 &&
                      a.stride * a.spread == 1 && a.dilation <= 8 &&
                      a.before < (a.taps - 1) * a.dilation;
    return fits && lesser(w.inputs, w.outputs) >= 32 && greater(w.inputs, w.outputs) <= 256 &&
           a.outputs >= 96 * a.dilation && w.pixels() >= 512;
  }

  Sequences(const Call& call, const Windows& w, Floats x, bool rounds, const Matrix& weights,
            const Epilogue& epilogue, float* y)
      : call_(call),
        w_(w),
        x_(x),
        rounds_(rounds),
        y_(y),
        weights_(weights),
        epilogue_(epilogue),
        guard_(call.number("transposed") ? kForCotangents : kForInputs),
        each_(kSide + 1 - w.down.taps),
        zeros_(fill(call.scratch(w.inputs), w.inputs, 0)),
        transformed_(call.scratch(kSide * Matrix::floats(w.inputs, w.outputs))) {}

  void run() const {
    // Pieces are cut between units of four stretches, which hold whole pooling windows.
    const Index unit = 4 * each_ * w_.down.dilation, units = ceil_div(w_.down.outputs, unit);
    const Index most_units = kMostTiles / (4 * w_.down.dilation);
    const Index blocks = ceil_div(units, most_units), pieces = w_.images * blocks;
    const Index workers = count_workers(call_, pieces, w_.pixels() * w_.inputs * w_.outputs);
    const Index rows = kSide * kMostTiles, held = kOutputs * kMostTiles * w_.outputs;
    const Index floats = rows * (padded(w_.inputs) + padded(w_.outputs)) + held;
    // How far a window reaches beyond its first step.
    const Index reach = (w_.down.taps - 1) * w_.down.dilation;
    const Index rounded = rounds_ * (most_units * unit + reach) * w_.inputs;
    const Index room = padded(floats + kGathered * weights_.depth + rounded);
    float* const scratch = call_.scratch(workers * room);
    run_pieces(call_, workers, kSide, [&](Index, Index point) { transform_weights(point); });
    run_pieces(call_, workers, pieces, [&](Index worker, Index piece) {
      const Range own = Range{0, units}.part(piece % blocks, blocks);
      Block b;
      b.image = piece / blocks, b.tiles = own.size() * 4 * w_.down.dilation;
      b.steps = {own.begin * unit, lesser(own.end * unit, w_.down.outputs)};
      b.inputs = {scratch + worker * room, padded(w_.inputs)};
      b.sums = {b.inputs[rows], padded(w_.outputs)};
      float* const result = y_ + w_.result_pixel(b.image, b.steps.begin, 0) * w_.outputs;
      b.outputs = {epilogue_.pooled > 1 ? b.sums[rows] : result, w_.outputs};
      b.windows = b.sums[rows] + held;
      b.read = w_.down.inside(w_.down.reach({own.begin * unit, own.end * unit}));
      const Floats x = x_ + (b.image * w_.down.inputs + b.read.begin) * w_.inputs;
      float* const copy = b.windows + kGathered * weights_.depth;
      if (rounds_) round_along<false>(x, b.read.size() * w_.inputs, copy);
      b.x = rounds_ ? copy : x.in_float32();
      convolve(b);
      for (Index i = 0; epilogue_.pooled > 1 && i < b.steps.size() / epilogue_.pooled; ++i) {
        const RowsOf<float> window = b.outputs.from(i * epilogue_.pooled);
        epilogue_.pool([&](Index k) JN_LAMBDA { return window[k]; }, result + i * w_.outputs,
                       w_.outputs);
      }
    });
  }

 private:
  static constexpr Index kMostTiles = 48, kGathered = 12;

  // Row point * kMostTiles + tile of `inputs` and `sums` is that point of that tile.
  struct Block {
    Index image, tiles;
    Range steps, read;  // of the output, and of the input
    const float* x;     // the steps that are read
    RowsOf<float> inputs, sums, outputs;
    float* windows;  // room for `kGathered` windows that are summed directly
  };

  Matrix transformed(Index point) const {
    float* const storage = transformed_ + point * Matrix::floats(w_.inputs, w_.outputs);
    return Matrix(w_.inputs, w_.outputs, storage);
  }

  // Evaluates the polynomial whose coefficients are the taps. At infinity, that is the last tap.
  void transform_weights(Index point) const {
    constexpr float kPlaces[] = {0, kA, -kA, kB, -kB, 0},
                    kScales[] = {kAt0, kAtA, kAtA, kAtB, kAtB, 1};
    const Index last = w_.down.taps - 1;
    for (Index j = 0; j < w_.outputs; j += kLanes) {
      for (Index k = 0; k < w_.inputs; ++k) {
        const auto tap = [&](Index t) { return load(weights_.element(t * w_.inputs + k, j)); };
        Vec value = tap(point ? last : 0);
        for (Index t = last - 1; kPlaces[point] != 0 && t >= 0; --t)
          value = value * kPlaces[point] + tap(t);
        store(transformed(point).element(k, j), value * kScales[point]);
      }
    }
  }

  // The tile's first output, counted from the block's.
  Index first_step(uint32_t tile) const {
    const uint32_t dilation = w_.down.dilation;
    return tile / dilation * dilation * each_ + tile % dilation;
  }

  // The input that this tap of this output reads, or zeros in the padding.
  const float* input(const Block& b, Index step, Index tap) const {
    const Index at = b.steps.begin + step + tap * w_.down.dilation - w_.down.before;
    const bool is_inside = at >= 0 && at < w_.down.inputs;
    return is_inside ? b.x + (at - b.read.begin) * w_.inputs : zeros_;
  }

  void convolve(const Block& b) const {
    Index swamped[kOutputs * kMostTiles];
    const Index count = transform_inputs(b, swamped);
    for (Index point = 0; point < kSide; ++point) {
      const Index row = point * kMostTiles;
      transformed(point).multiply(RowsOf<const float>(b.inputs.from(row)), b.tiles,
                                  b.sums.from(row), 0, round_up(w_.outputs, kLanes));
    }
    each_ == 4 ? transform_sums<4>(b) : each_ == 3 ? transform_sums<3>(b) : transform_sums<2>(b);
    epilogue_.finish(b.outputs, b.steps.size(), w_.outputs);
    for (Index i = 0; i < count; i += kGathered)
      sum_directly(b, swamped + i, lesser(kGathered, count - i));
  }

  // Also lists the outputs whose tile's peak swamps their own window, and returns their count.
  __attribute__((noinline)) Index transform_inputs(const Block& b, Index* swamped) const {
    const Index channels = w_.inputs, point_step = kMostTiles * b.inputs.stride;
    Index count = 0;
    for (Index tile = 0; tile < b.tiles; ++tile) {
      const Index first = first_step(tile);
      const float* steps[kSide];
      Vec peaks[8];
      repeat<kSide>([&](int i) JN_LAMBDA { steps[i] = input(b, first, i); });
      repeat<8>([&](int i) JN_LAMBDA { peaks[i] = Vec{}; });
      float* const to = b.inputs[tile];
      for_vectors(channels, [&](auto at) JN_LAMBDA {
        Vec in[kSide], out[kSide];
        repeat<kSide>([&](int i)
                          JN_LAMBDA { in[i] = at(steps[i]), Peak::include(peaks[i], in[i]); });
        FromInput::apply(in, out);
        repeat<kSide>([&](int i) JN_LAMBDA { store(to + at.offset + i * point_step, out[i]); });
      });
      const Vec low = combine_lanes_of_four<Peak>(peaks),
                high = combine_lanes_of_four<Peak>(peaks + 4);
      const float faintest = guard_.faintest(Peak::of_four(Peak::combine(low, high)));
      if (low[2] >= faintest && low[3] >= faintest) continue;  // every window holds one of these
      for (Index i = 0; i < each_; ++i) {
        bool is_clear = false;
        for (Index k = i; k < i + w_.down.taps; ++k)
          is_clear |= (k < 4 ? low : high)[k % 4] >= faintest;
        const Index step = first + i * w_.down.dilation;
        if (!is_clear && step < b.steps.size()) swamped[count++] = step;
      }
    }
    return count;
  }

  template <int kEach>
  __attribute__((noinline)) void transform_sums(const Block& b) const {
    const Index channels = w_.outputs, point_step = kMostTiles * b.sums.stride;
    const Index dilation = w_.down.dilation, length = b.steps.size();
    float* const y = b.outputs.data;
    const float* const residual = epilogue_.residual_of(y);
    for (Index tile = 0; tile < b.tiles; ++tile) {
      const Index first = first_step(tile);
      const float* const from = b.sums[tile];
      for_vectors(channels, [&](auto at) JN_LAMBDA {
        Vec in[kSide], out[kOutputs];
        repeat<kSide>([&](int i) JN_LAMBDA { in[i] = load(from + at.offset + i * point_step); });
        ToOutput::apply(in, out);
        if (kEach < kOutputs) out[kEach - 1] += in[kSide - 1];  // the last output takes infinity
        const auto f = epilogue_.begin(at, 0);
        repeat<kEach>([&](int i) JN_LAMBDA {
          const Index step = first + i * dilation, offset = step * channels;
          if (step < length)
            at.set(y + offset, residual ? f(out[i], at(residual + offset)) : f(out[i]));
        });
      });
    }
  }

  void sum_directly(const Block& b, const Index* steps, Index count) const {
    const ListedRows<const float> in{b.windows, weights_.depth, kInOrder.numbers};
    const ListedRows<float> out{b.outputs.data, w_.outputs, steps};
    for (Index tap = 0, k = 0; tap < w_.down.taps; ++tap, k += w_.inputs) {
      for (Index i = 0; i < count; ++i) {
        copy(input(b, steps[i], tap), b.windows + i * weights_.depth + k, w_.inputs);
      }
      weights_.rows(k, w_.inputs).multiply(in.from_column(k), count, out, 0, w_.outputs, k > 0);
    }
    epilogue_.apply(out, count, {0, w_.outputs});
  }

  const Call& call_;
  const Windows w_;
  const Floats x_;
  const bool rounds_;
  float* const y_;
  const Matrix weights_;
  const Epilogue& epilogue_;
  const Guard guard_;
  const Index each_;  // outputs in a tile
  const float* const zeros_;
  float* const transformed_;
};

}  // namespace winograd
}  // namespace
}  // namespace jaxnets
