// Batch normalisation in training, with the activation that follows it, in float32. Threads take
// chunks of up to 512 rows, and vectors run along the channels. Forward and backward each read
// their input twice: once for two sums in each channel, and once to write the result. The backward
// pass recomputes the activation's input, so x is the only large array that is saved for it.
//
//   x           (rows, channels)
//   scale       (channels), and so is the bias
//   mask        bool (rows), or left out. The rows that it leaves out are not read, and give zeros
//   statistics  (3, channels): the mean in float32, what that lost to rounding, and the variance
#pragma once

#include "../activations.h"
#include "../gemm.h"

namespace jaxnets {
namespace {

// Cuts the rows into chunks. Their size depends only on the shape, so the rounding does too.
class RowChunks {
 public:
  static constexpr Index kMostRows = 512;

  RowChunks(const Call& call, const Array& x, const Array& mask)
      : channels(x.dims[1]),
        count(ceil_div(x.dims[0], clamp(kTaskElements / channels, 64, kMostRows))),
        call_(call),
        rows_{0, x.dims[0]},
        mask_(static_cast<const bool*>(mask.data)) {}

  // Calls f(chunk, numbers, kept) with the numbers of each chunk's kept rows.
  template <class F>
  void each(const F& f) const {
    const Index workers = count_workers(call_, count, 8 * rows_.end * channels);
    run_pieces(call_, workers, count, [&](Index, Index chunk) {
      const Range rows = rows_.part(chunk, count);
      Index numbers[kMostRows];
      f(chunk, numbers, list_rows(mask_, rows.begin, rows.end, numbers));
    });
  }

  // Sums two terms over the listed rows, into `first` and `second`. with(at) returns a function
  // terms(row offset, a, b) that adds one row's terms to a and b. Only `kTogether` rows are summed
  // at a time, so that memory is read almost in order.
  template <class F>
  JN_INLINE void sum(const Index* numbers, Index kept, float* first, float* second,
                     const F& with) const {
    fill(first, channels, 0), fill(second, channels, 0);
    const Index width = channels;
    for (Index top = 0; top < kept; top += kTogether) {
      for_vectors(width, [&](auto at) JN_LAMBDA {
        const auto terms = with(at);
        Vec a{}, b{};
        for (Index r = top; r < lesser(kept, top + kTogether); ++r) terms(numbers[r] * width, a, b);
        at.set(first, at(first) + a), at.set(second, at(second) + b);
      });
    }
  }

  // Fills `out`. with(at) returns a function from a row's offset to its vector of results.
  template <class F>
  JN_INLINE void map(float* out, const F& with) const {
    each([&](Index chunk, const Index* numbers, Index kept) {
      const Index width = channels;
      const Range rows = rows_.part(chunk, count);
      if (kept < rows.size()) fill(out + rows.begin * width, rows.size() * width, 0);
      for (Index top = 0; top < kept; top += kTogether) {
        for_vectors(width, [&](auto at) JN_LAMBDA {
          const auto value = with(at);
          for (Index r = top; r < lesser(kept, top + kTogether); ++r) {
            at.set(out + numbers[r] * width, value(numbers[r] * width));
          }
        });
      }
    });
  }

  const Index channels, count;

 private:
  static constexpr Index kTogether = 8;  // rows

  const Call& call_;
  const Range rows_;
  const bool* const mask_;
};

// The activation's input is (x - mean) * factor + shift.
struct Normalization {
  Normalization(const Call& call, const Array& scale, const Array& bias, const Array& statistics) {
    const Index channels = scale.elements;
    const double eps = call.number("eps");
    mean = floats(statistics), rest = mean + channels;
    inverse = call.scratch(3 * channels), factor = inverse + channels, shift = factor + channels;
    for (Index c = 0; c < channels; ++c) {
      inverse[c] = 1 / __builtin_sqrt(rest[channels + c] + eps);
      factor[c] = floats(scale)[c] * inverse[c];
      shift[c] = floats(bias)[c] - rest[c] * factor[c];
    }
  }

  const float *mean, *rest;
  float *inverse, *factor, *shift;  // `inverse` is 1 / standard deviation
};

// (x, scale, bias, mask?) -> y, statistics
void batch_norm(const Call& call) {
  const Array* in = call.operands;
  const RowChunks chunks(call, in[0], in[3]);
  const Index channels = chunks.channels, stride = padded(channels);
  const float* const x = floats(in[0]);

  // Each chunk sums distances from a pivot near its mean, so that a large offset costs no accuracy.
  const RowsOf<float> partial{call.scratch(3 * chunks.count * stride), 3 * stride};
  Index* const counts = scratch_indices(call, chunks.count);
  chunks.each([&](Index chunk, const Index* numbers, Index kept) {
    float *pivot = partial[chunk], *sums = pivot + stride, *squares = sums + stride;
    fill(pivot, channels, 0), counts[chunk] = kept;
    const Index sample = ceil_div<Index>(kept, 8);
    for (Index r = 0; r < sample; ++r) add(x + numbers[r] * channels, pivot, channels);
    const float share = 1.0f / greater<Index>(sample, 1);
    for_vectors(channels, [=](auto at) JN_LAMBDA { at.set(pivot, at(pivot) * share); });
    chunks.sum(numbers, kept, sums, squares, [=](auto at) JN_LAMBDA {
      return [=, centre = at(pivot)](Index row, Vec& sum, Vec& square) JN_LAMBDA {
        const Vec distance = at.streaming(x + row) - centre;
        sum += distance, square += distance * distance;
      };
    });
  });
  float* const statistics = floats(call.results[1]);
  for (Index c = 0; c < channels; ++c) {
    double count = 0, total = 0, squares = 0;
    for (Index i = 0; i < chunks.count; ++i) {
      count += counts[i], total += double(partial[i][c]) * counts[i] + partial[i][stride + c];
    }
    const double share = 1 / greater(count, 1.0), mean = total * share;
    for (Index i = 0; i < chunks.count; ++i) {
      const double gap = partial[i][c] - mean;
      squares += partial[i][2 * stride + c] + gap * (2 * partial[i][stride + c] + gap * counts[i]);
    }
    statistics[c] = mean, statistics[channels + c] = mean - float(mean);
    statistics[2 * channels + c] = greater(0.0, squares * share);
  }

  const Normalization n(call, in[1], in[2], call.results[1]);
  with_derivative(call.number("activation"), call.number("slope"), [&](auto f, auto) {
    chunks.map(floats(call.results[0]), [=](auto at) JN_LAMBDA {
      const Vec mean = at(n.mean), factor = at(n.factor), shift = at(n.shift);
      return [=](Index row)
                 JN_LAMBDA { return f((at.streaming(x + row) - mean) * factor + shift); };
    });
  });
}

// (the cotangent of y, x, scale, bias, statistics, mask?) -> the cotangents of x, scale and bias
void batch_norm_backward(const Call& call) {
  const Array* in = call.operands;
  const RowChunks chunks(call, in[1], in[5]);
  const Index channels = chunks.channels, stride = padded(channels);
  const float *const g = floats(in[0]), *const x = floats(in[1]);
  const Normalization n(call, in[2], in[3], in[4]);
  const RowsOf<float> partial{call.scratch(2 * chunks.count * stride), 2 * stride};
  Index* const counts = scratch_indices(call, chunks.count);
  float *const intercept = call.scratch(channels), *const coefficient = call.scratch(channels);

  with_derivative(call.number("activation"), call.number("slope"), [&](auto, auto pull_back) {
    chunks.each([&](Index chunk, const Index* numbers, Index kept) {
      counts[chunk] = kept;
      chunks.sum(numbers, kept, partial[chunk], partial[chunk] + stride, [=](auto at) JN_LAMBDA {
        const Vec mean = at(n.mean), factor = at(n.factor), shift = at(n.shift);
        return [=](Index row, Vec& sum, Vec& product) JN_LAMBDA {
          const Vec centred = at.streaming(x + row) - mean;
          const Vec slope = pull_back(at.streaming(g + row), centred * factor + shift);
          sum += slope, product += slope * centred;
        };
      });
    });
    // The gradient of x is slope * factor - (intercept + centred * coefficient).
    for (Index c = 0; c < channels; ++c) {
      double count = 0, sum = 0, product = 0;
      for (Index i = 0; i < chunks.count; ++i) {
        count += counts[i], sum += partial[i][c], product += partial[i][stride + c];
      }
      const double d_scale = (product - n.rest[c] * sum) * n.inverse[c];
      const double share = n.factor[c] / greater(count, 1.0);
      floats(call.results[1])[c] = d_scale, floats(call.results[2])[c] = sum;
      coefficient[c] = share * d_scale * n.inverse[c];
      intercept[c] = share * sum - n.rest[c] * coefficient[c];
    }
    chunks.map(floats(call.results[0]), [=](auto at) JN_LAMBDA {
      const Vec mean = at(n.mean), factor = at(n.factor), shift = at(n.shift);
      return [=, intercept = at(intercept), coefficient = at(coefficient)](Index row) JN_LAMBDA {
        const Vec centred = at.streaming(x + row) - mean;
        return pull_back(at.streaming(g + row), centred * factor + shift) * factor -
               (intercept + centred * coefficient);
      };
    });
  });
}

}  // namespace
}  // namespace jaxnets
