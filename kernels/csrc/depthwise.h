// Depthwise convolution, with vectors along the channels. The input is read in place, and taps that
// fall in the padding are skipped.
//
// A tile is 8 pixels of one output row by one vector. Up to three neighbouring taps share each load
// of an input, so a 3x3 window takes under 4 loads for each result in place of 9. The rows of the
// input come from memory once, and from L1 or L2 for their other taps.
//
// The input and the weight are of type `T`, float or `Bfloat16`, and are widened in registers.
#pragma once

#include "epilogue.h"

namespace jaxnets {
namespace {

template <class T>
class Depthwise {
 public:
  // `weight` is (taps, channels). With `flipped`, the taps are in reverse order.
  Depthwise(const Call& call, const Windows& w, const T* weight, bool flipped)
      : call_(call),
        images_(w.images),
        channels_(w.outputs),
        // A sequence is turned on its side, so that the tiles lie along it.
        down_(w.is_sequence() ? w.across : w.down),
        across_(w.is_sequence() ? w.down : w.across),
        tap_step_(flipped ? -channels_ : channels_),
        weight_(flipped ? weight + (w.taps() - 1) * channels_ : weight) {}

  void run(const T* x, const Epilogue& epilogue, float* y) const {
    const Index lines = images_ * down_.outputs, taps = down_.taps * across_.taps;
    const Index elements = across_.outputs * channels_, tiles = ceil_div(across_.steps(), kPixels);
    // A piece of work is some whole lines, or a segment of a long one.
    const Index segments = clamp(elements / kPieceElements, 1, tiles);
    const Index stacks = ceil_div(lines, greater<Index>(1, kPieceElements / elements));
    const Index workers = count_workers(call_, stacks * segments, lines * elements * (taps + 16));
    const Index room = padded(taps * sizeof(Run) / sizeof(float));
    float* const scratch = call_.scratch(workers * room);
    run_pieces(call_, workers, stacks * segments, [&](Index worker, Index piece) {
      Run* const runs = reinterpret_cast<Run*>(scratch + worker * room);
      const Range own = Range{0, lines}.part(piece / segments, stacks);
      const Range part = Range{0, tiles}.part(piece % segments, segments);
      for (Index line = own.begin; line < own.end; ++line) {
        for (Index phase = 0; phase < across_.spread; ++phase) {
          const Range steps{part.begin * kPixels, lesser(part.end * kPixels, across_.steps(phase))};
          float* const row = y + line * elements + phase * channels_;
          along_row(runs, list_runs(x, line, phase, runs), steps, epilogue, row);
        }
      }
    });
  }

 private:
  static constexpr Index kPixels = 8, kPieceElements = 1 << 14;
  static constexpr int kMostTaps = 3;

  // Taps that read neighbouring inputs of one row. The first reads `row[start]` for output 0.
  struct Run {
    const T *row, *weight;
    Index start, taps;
  };

  // Lists the taps of one phase of an output row that read a row of the image. Returns the end.
  Run* list_runs(const T* x, Index line, Index phase, Run* runs) const {
    const Axis down = down_, across = across_;  // copies, which no store can change
    const Index image = line / down.outputs, output = line % down.outputs;
    const Index top = output / down.spread * down.stride, down_phase = output % down.spread;
    const Index most = across.stride <= 2 && across.dilation == 1 ? kMostTaps : 1;
    for (Index i = 0; i < down.taps; ++i) {
      const Index input = top + down.shift(i);
      if (down.phase(i) != down_phase || input < 0 || input >= down.inputs) continue;
      const T* const row = x + (image * down.inputs + input) * across.inputs * channels_;
      for (Index j = 0, length = most; j < across.taps; ++j) {
        if (across.phase(j) != phase) continue;
        if (length == most) {
          const T* const weight = weight_ + (i * across.taps + j) * tap_step_;
          *runs++ = {row, weight, across.shift(j) * channels_, length = 0};
        }
        runs[-1].taps = ++length;
      }
    }
    return runs;
  }

  __attribute__((noinline)) void along_row(const Run* runs, const Run* end, Range steps,
                                           const Epilogue& epilogue, float* y) const {
    const float* const residual = epilogue.residual_of(y);
    const Index channels = channels_, stride = across_.stride, y_step = across_.spread * channels;
    const Index length = across_.inputs * channels, tap_step = across_.spread * tap_step_;
    for (Index step = steps.begin; step < steps.end; step += kPixels) {
      const Index count = lesser(kPixels, steps.end - step), origin = step * stride * channels;
      const RowsOf<float> out{y + step * y_step, y_step};
      for_vectors(channels, [&](auto at) JN_LAMBDA {
        Vec sums[kPixels];
        repeat<kPixels>([&](int i) JN_LAMBDA { sums[i] = Vec{}; });
        for (const Run* run = runs; run < end; ++run) {
          const Line line{run->row, origin + run->start, channels, length, run->weight, tap_step};
          if (run->taps == 1) {
            line.with_step(stride * channels).template add<1, 1>(at, sums);
          } else if (stride == 1) {
            run->taps == 3 ? line.template add<3, 1>(at, sums) : line.template add<2, 1>(at, sums);
          } else {
            run->taps == 3 ? line.template add<3, 2>(at, sums) : line.template add<2, 2>(at, sums);
          }
        }
        const auto f = epilogue.begin(at, 0);
        Index offset = step * y_step;
        repeat<kPixels>([&](int i) JN_LAMBDA {
          if (i >= count) return;
          at.set(y + offset, residual ? f(sums[i], at(residual + offset)) : f(sums[i]));
          offset += y_step;
        });
      });
      epilogue.finish(out, count, channels);
    }
  }

  // The inputs `row[start + i * step]` of a tile, of which those outside [0, length) are padding.
  struct Line {
    const T* row;
    Index start, step, length;
    const T* weight;
    Index tap_step;

    JN_INLINE Line with_step(Index other) const {
      return {row, start, other, length, weight, tap_step};
    }

    template <int kTaps, int kStride, class At>
    JN_INLINE void add(At at, Vec* sums) const {
      Vec factors[kTaps];
      repeat<kTaps>([&](int t) JN_LAMBDA { factors[t] = at(weight + t * tap_step); });
      const T* const from = opaque(row + at.offset);
      Index place = start;
      repeat<(kPixels - 1) * kStride + kTaps>([&](int i) JN_LAMBDA {
        if (__builtin_expect(uint64_t(place) < uint64_t(length), 1)) {
          const Vec x = At{0, at.count}(from + place);
          repeat<kTaps>([&](int t) JN_LAMBDA {
            const int pixel = (i - t) / kStride;
            if (i < t || (i - t) % kStride || pixel >= kPixels) return;
            multiply_add(sums[pixel], x, factors[t]);
          });
        }
        place += step;
        asm("" : "+r"(place));
      });
    }
  };

  const Call& call_;
  const Index images_, channels_;
  const Axis down_, across_;
  const Index tap_step_;
  const T* const weight_;
};

}  // namespace
}  // namespace jaxnets
