// Max and average pooling in float32, and their gradients. A piece of work is a band of one image's
// rows, and vectors run along the channels. Windows are read in place, with no padded copy: padding
// is ignored, and a window that holds only padding gives zeros.
//
//   x        (batch, height, width, channels)
//   windows  int32 (2, 6), for `Windows`
#pragma once

#include "../windows.h"

namespace jaxnets {
namespace {

// The inputs in the window of this output.
JN_INLINE Range window_of(const Axis& axis, Index output) {
  const Index first = output * axis.stride - axis.before;
  return axis.inside({first, first + axis.taps});
}

// Whether `value` replaces `best`. The first of equal values wins, and so does the first NaN.
JN_INLINE Ints exceeds(Vec value, Vec best) { return ~(value <= best) & (best == best); }

// Calls f(image, rows) for bands of the `height` rows of each image.
template <class F>
void for_bands(const Call& call, const Windows& w, Index height, const F& f) {
  const Index elements = w.down.inputs * w.across.inputs * w.inputs;
  const Index bands = clamp(elements / kTaskElements, 1, ceil_div<Index>(height, 8));
  const Index pieces = w.images * bands;
  const Index workers = count_workers(call, pieces, 8 * w.images * elements);
  run_pieces(call, workers, pieces, [&](Index, Index piece) {
    f(piece / bands, Range{0, height}.part(piece % bands, bands));
  });
}

// Calls f(offset) for the pixels of a rectangle of an image.
template <class F>
JN_INLINE void for_taps(const Windows& w, Range rows, Range columns, const F& f) {
  for (Index i = rows.begin; i < rows.end; ++i) {
    const Index end = w.input_pixel(0, i, columns.end) * w.inputs;
    for (Index at = end - columns.size() * w.inputs; at < end; at += w.inputs) f(at);
  }
}

// (x, windows) -> y
void pool(const Call& call) {
  const Windows windows(call.operands[0], call.results[0], call.operands[1]);
  const bool takes_max = call.number("takes_max");
  for_bands(call, windows, windows.down.outputs, [&](Index image, Range band) {
    const Windows w = windows;  // a copy, which no store can change
    const float* const x = floats(call.operands[0]) + w.input_pixel(image, 0, 0) * w.inputs;
    float* y = floats(call.results[0]) + w.output_pixel(image, band.begin, 0) * w.inputs;
    for (Index row = band.begin; row < band.end; ++row) {
      for (Index column = 0; column < w.across.outputs; ++column, y += w.inputs) {
        const Range rows = window_of(w.down, row), columns = window_of(w.across, column);
        const Index count = rows.size() * columns.size();
        if (takes_max && count) {
          for_vectors(w.inputs, [&](auto at) JN_LAMBDA {
            Vec best = splat(-kInf);
            for_taps(w, rows, columns,
                     [&](Index i) JN_LAMBDA { best = Max::combine(at.streaming(x + i), best); });
            at.set(y, best);
          });
        } else {
          const float share = 1.0f / greater<Index>(count, 1);
          for_vectors(w.inputs, [&](auto at) JN_LAMBDA {
            Vec sum{};
            for_taps(w, rows, columns, [&](Index i) JN_LAMBDA { sum += at.streaming(x + i); });
            at.set(y, sum * share);
          });
        }
      }
    }
  });
}

// (x, windows, the cotangent of y) -> the cotangent of x
//
// Max pooling finds the maxima again, and average pooling never reads x. A piece of work owns a
// band of the result, and visits every window that reaches into it.
void pool_backward(const Call& call) {
  const Windows windows(call.results[0], call.operands[2], call.operands[1]);
  const bool takes_max = call.number("takes_max");
  for_bands(call, windows, windows.down.inputs, [&](Index image, Range band) {
    const Windows w = windows;
    const Index origin = w.input_pixel(image, 0, 0) * w.inputs;
    const Index row_floats = w.across.inputs * w.inputs;
    const float* const x = takes_max ? floats(call.operands[0]) + origin : nullptr;
    float* const dx = floats(call.results[0]) + origin;
    fill(dx + band.begin * row_floats, band.size() * row_floats, 0);
    const Index first = ceil_signed(band.begin + w.down.before - w.down.taps + 1, w.down.stride);
    const Index last = ceil_signed(band.end + w.down.before, w.down.stride);
    for (Index row = greater<Index>(first, 0); row < lesser(last, w.down.outputs); ++row) {
      const Range rows = window_of(w.down, row);
      const Range own{greater(rows.begin, band.begin), lesser(rows.end, band.end)};
      const float* g = floats(call.operands[2]) + w.output_pixel(image, row, 0) * w.inputs;
      for (Index column = 0; column < w.across.outputs; ++column, g += w.inputs) {
        const Range columns = window_of(w.across, column);
        if (takes_max) {
          for_vectors(w.inputs, [&](auto at) JN_LAMBDA {
            Vec best = splat(-kInf);
            Ints tap{}, winner{};
            for_taps(w, rows, columns, [&](Index i) JN_LAMBDA {
              const Vec value = at.streaming(x + i);
              const Ints wins = exceeds(value, best);
              best = wins ? value : best, winner = wins ? tap : winner, tap += 1;
            });
            const Vec slope = at(g);
            winner -= int32_t((own.begin - rows.begin) * columns.size());
            for_taps(w, own, columns, [&](Index i) JN_LAMBDA {
              at.set(dx + i, at(dx + i) + (winner == 0 ? slope : Vec{})), winner -= 1;
            });
          });
        } else {
          const float share = 1.0f / greater<Index>(rows.size() * columns.size(), 1);
          for_vectors(w.inputs, [&](auto at) JN_LAMBDA {
            const Vec slope = at(g) * share;
            for_taps(w, own, columns,
                     [&](Index i) JN_LAMBDA { at.set(dx + i, at(dx + i) + slope); });
          });
        }
      }
    }
  });
}

}  // namespace
}  // namespace jaxnets
