// Rounds weights to int8, with exactly the arithmetic of the NumPy code in `formats.py`.
//
// The first operand is a `Strided` matrix in the "format" of floats. A piece of it is read from
// memory to find its scales, and again from cache to be rounded. A weight that is not finite makes
// its scale so too.
#pragma once

#include "../activations.h"
#include "../packing.h"

namespace jaxnets {
namespace {

constexpr float kTiny = 0x1p-126f;  // the least normal float

// The first operand, as floats.
class FloatSource {
 public:
  static constexpr int kRows = Strided<uint32_t>::kBlockRows;

  explicit FloatSource(const Call& call)
      : depth(call.operands[0].dims[0]),
        width(call.operands[0].dims[1]),
        format_(call.number("format")),
        matrix_(strided_operand<uint32_t>(call)) {}

  // Calls f(k, j, block) as `Strided::for_blocks` does, for a part of the matrix.
  template <class F>
  void for_blocks(Range rows, Range columns, const F& f) const {
    const auto call_f = [](const void* f, Index k, Index j, const Vec* block) {
      (*static_cast<const F*>(f))(k, j, block);
    };
    format::with_floats(format_, [&](auto as) { visit<decltype(as)>(rows, columns, call_f, &f); });
  }

  const Index depth, width;

 private:
  // The visitor is called through a pointer, so that each format's reader is compiled only once.
  template <class Format>
  __attribute__((noinline)) void visit(Range rows, Range columns,
                                       void (*visitor)(const void*, Index, Index, const Vec*),
                                       const void* closure) const {
    const Strided<typename Format::Element> whole{matrix_.data, depth, width, matrix_.stride,
                                                  matrix_.transposed};
    whole.rows(rows.begin, rows.size())
        .columns(columns.begin, columns.size())
        .for_blocks([=](Index k, Index j, const Bits* bits) JN_LAMBDA {
          Vec block[kRows];
          repeat<kRows>([&](int i) JN_LAMBDA { block[i] = Format::widen(bits[i], 0); });
          visitor(closure, rows.begin + k, columns.begin + j, block);
        });
  }

  const int format_;
  const Strided<uint32_t> matrix_;  // `visit` gives it the format's element type
};

// Stores the nearest integers to `values` at row `k` and column `j` of an int8 matrix.
JN_INLINE void store_rounded(const Array& matrix, Index k, Index j, Vec values) {
  const Index width = matrix.dims[1];
  if (k >= matrix.dims[0]) return;
  int8_t* const out = static_cast<int8_t*>(matrix.data) + k * width + j;
  const Bytes bytes = low_bytes((Ints)(values + kRound));
  j + kLanes <= width ? void(std::memcpy(out, &bytes, kLanes)) : write_part(out, bytes, width - j);
}

// Calls f(range) for pieces of `step` numbers from 0 to `count`, on threads if `source` is large.
template <class F>
void for_ranges(const Call& call, const FloatSource& source, Index count, Index step, const F& f) {
  const Index pieces = ceil_div(count, step);
  run_pieces(call, count_workers(call, pieces, 8 * source.depth * source.width), pieces,
             [&](Index, Index i) {
               f(Range{i * step, lesser(count, (i + 1) * step)});
             });
}

// weight -> (values, a scale for each column)
void quantize_columns(const Call& call) {
  constexpr Index kSide = 64;  // a square of the result is written at a time, in whole cache lines
  const FloatSource source(call);
  for_ranges(call, source, source.width, kSide, [&](Range columns) {
    Vec scales[kSide / kLanes] = {};
    source.for_blocks({0, source.depth}, columns, [&](Index, Index j, const Vec* block) {
      Vec& most = scales[(j - columns.begin) / kLanes];
      repeat<FloatSource::kRows / 4>([&](int group) JN_LAMBDA {
        const Vec* const w = block + group / 2 * 8 + group % 2 * 2;
        const Vec spread = magnitude(w[0]) + magnitude(w[1]) + magnitude(w[4]) + magnitude(w[5]);
        most = Max::combine(most, spread + magnitude(w[0] + w[1] + w[4] + w[5]));
      });
    });
    for_vectors(columns.size(), [&](auto at) JN_LAMBDA {
      Vec& scale = scales[at.offset / kLanes];
      scale = larger(splat(kTiny), scale / 2 / 126);
      at.set(floats(call.results[1]) + columns.begin, scale);
    });
    for (Index top = 0; top < source.depth; top += kSide) {
      const Range rows{top, lesser(source.depth, top + kSide)};
      source.for_blocks(rows, columns, [&](Index k, Index j, const Vec* block) {
        const Vec scale = scales[(j - columns.begin) / kLanes];
        for (int i = 0; i < FloatSource::kRows; ++i) {
          store_rounded(call.results[0], k + i, j, block[i] / scale);
        }
      });
    }
  });
}

// (table, mean, spread) -> (values, a scale for each row), of (table - mean) / spread
void quantize_rows(const Call& call) {
  constexpr int kRows = FloatSource::kRows;
  const FloatSource source(call);
  const auto for_standardized = [&](Range rows, const auto& f) {
    source.for_blocks(rows, {0, source.width}, [&](Index, Index j, const Vec* block) {
      const auto row = [&](int operand) {
        const float* const p = floats(call.operands[operand]) + j;
        return j + kLanes <= source.width ? load(p) : load(p, source.width - j);
      };
      const Vec mean = row(1), spread = larger(splat(kTiny), row(2));
      for (int i = 0; i < rows.size(); ++i) f(i, j, (block[i] - mean) / spread);
    });
  };
  for_ranges(call, source, source.depth, kRows, [&](Range rows) {
    Vec most[kRows] = {};
    for_standardized(rows,
                     [&](int i, Index, Vec v) { most[i] = Max::combine(most[i], magnitude(v)); });
    float* const scales = floats(call.results[1]) + rows.begin;
    for (int i = 0; i < rows.size(); ++i) {
      scales[i] = greater(kTiny, combine_lanes<Max>(most[i]) / 127);
    }
    for_standardized(rows, [&](int i, Index j, Vec v) {
      store_rounded(call.results[0], rows.begin + i, j, v / scales[i]);
    });
  });
}

// table -> the mean and the standard deviation of each column. The table is read twice.
void column_moments(const Call& call) {
  constexpr Index kBand = 512;
  const FloatSource source(call);
  const Index share = round_up(ceil_div<Index>(source.width, call.threads()), kStrip);
  for_ranges(call, source, source.width, clamp(share, kStrip, kBand), [&](Range columns) {
    const auto average = [&](Vec* sums, const auto& term) {
      source.for_blocks({0, source.depth}, columns, [&](Index k, Index j, const Vec* block) {
        const Index v = (j - columns.begin) / kLanes;
        Vec sum = sums[v];
        for (int i = 0; i < lesser<Index>(FloatSource::kRows, source.depth - k); ++i) {
          const volatile Vec rounded = term(block[i], v);  // not fused with the sum
          sum += rounded;
        }
        sums[v] = sum;
      });
      for (Index v = 0; v < kBand / kLanes; ++v) sums[v] /= float(source.depth);
    };
    Vec means[kBand / kLanes] = {}, variances[kBand / kLanes] = {};
    average(means, [](Vec x, Index) { return x; });
    average(variances, [&](Vec x, Index v) { return (x - means[v]) * (x - means[v]); });
    for_vectors(columns.size(), [&](auto at) JN_LAMBDA {
      at.set(floats(call.results[0]) + columns.begin, means[at.offset / kLanes]);
      at.set(floats(call.results[1]) + columns.begin, sqrt(variances[at.offset / kLanes]));
    });
  });
}

}  // namespace
}  // namespace jaxnets
