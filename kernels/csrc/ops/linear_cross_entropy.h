// The cross-entropy of `x @ weight + bias`, and its gradients, a block of rows at a time.
//
// A first pass over the classes, in bands of 192, stores the block's exponentials. Once their sums
// are known, a second pass turns each band into the gradient of its logits and multiplies that by
// the weights and by the input. So no product is computed twice, and the scratch space does not
// grow with the rows. Each block reads the weights twice, and reads and writes their gradient once.
//
//   x        (rows, depth)
//   weight   (depth, classes), or with the attribute "transposed" the other way round
//   bias     (classes)
//   labels   int32 (rows); one outside the classes makes its row NaN
//   g        (rows), the gradient at each loss. A row where it is 0 is not read, and gives zeros.
//
// If the products round, x and the weight may be bfloat16.
//
// The results are the loss (rows), the log-sum-exp (rows, 2) as the largest logit and the rest, and
// the gradients of x, the weight and the bias. The first gradient, or the other two, may be empty,
// and are then not computed.
#pragma once

#include "../gemm_bfloat16.h"

namespace jaxnets {
namespace {

class LinearCrossEntropy {
 public:
  LinearCrossEntropy(const Call& call, bool rounds)
      : call_(call),
        rounds_(rounds),
        transposed_(call.number("transposed")),
        smoothing_(call.number("smoothing")),
        depth_(call.operands[0].dims[1]),
        classes_(call.operands[2].elements),
        bands_(ceil_div(classes_, kBand)),
        dx_(wanted(2)),
        d_weight_(wanted(3)),
        d_bias_(wanted(4)) {}

  void run() {
    for (int i = 0; i < 5; ++i) clear(call_.results[i]);
    Index* const numbers = scratch_indices(call_, call_.operands[4].elements);
    Index kept = 0;
    for (Index row = 0; row < call_.operands[4].elements; ++row) {
      if (floats(call_.operands[4])[row] != 0) numbers[kept++] = row;
    }
    if (!kept) return;
    // A block's exponentials take about the larger of the weights' size and `kExponentials`.
    const Index blocks = ceil_div(kept, clamp(greater(depth_, kExponentials / classes_), 48, 384));
    allocate(ceil_div(kept, blocks));
    const PartialSums dx(call_, call_.scratch(most_rows_ * depth_), dx_ ? most_rows_ * depth_ : 0,
                         lesser(bands_, 2 * PartialSums::kPieces));
    for (Index block = 0; block < blocks; ++block) {
      const Range own = Range{0, kept}.part(block, blocks);
      numbers_ = numbers + own.begin, rows_ = own.size();
      const AnyRows x{call_.operands[0], depth_, numbers_};
      for (Index r = 0; r < rows_; ++r) {
        x[r].visit([&](const auto* row) { copy(row, x_[r], depth_); });
      }
      run_pieces(call_, workers_, bands_, [&](Index worker, Index b) { exponentiate(worker, b); });
      normalize();
      if (dx_ || d_weight_) pull_back(dx);
    }
  }

 private:
  static constexpr Index kBand = 192, kSlab = 256 << kPairs, kExponentials = 14 << 20;
  static constexpr Index kStride = padded(kBand);
  // Each band stores three statistics for each row: the largest logit, the sum of the exponentials
  // of the logits minus that, and the sum of the logits.
  enum { kTop, kTotal, kSum, kStatistics };

  float* wanted(int result) const {
    return call_.results[result].elements ? floats(call_.results[result]) : nullptr;
  }

  void clear(const Array& array) const {
    const Index tasks = ceil_div(array.elements, 8 * kTaskElements);
    parallel_for(call_, tasks, [&](Index task) {
      const Range part = Range{0, array.elements}.part(task, tasks);
      fill(floats(array) + part.begin, part.size(), 0);
    });
  }

  void allocate(Index rows) {
    most_rows_ = rows, workers_ = count_workers(call_, bands_, rows * depth_ * classes_);
    x_ = {call_.scratch(rows * padded(depth_)), padded(depth_)};
    packed_x_ = call_.scratch(RoundingMatrix::floats(rows, depth_));
    statistics_ = {call_.scratch(bands_ * kStatistics * padded(rows)), padded(rows)};
    picked_ = call_.scratch(rows), g_ = call_.scratch(rows);
    exponentials_ = call_.scratch((dx_ || d_weight_ ? bands_ : workers_) * rows * kStride);
    packed_floats_ = RoundingMatrix::floats(greater(kSlab, rows), kSlab);
    packed_ = call_.scratch(workers_ * packed_floats_);
  }

  Range columns(Index band) const { return {band * kBand, lesser(classes_, (band + 1) * kBand)}; }
  float* statistic(Index band, int which) const { return statistics_[band * kStatistics + which]; }
  Index label(Index r) const { return static_cast<int32_t*>(call_.operands[3].data)[numbers_[r]]; }
  RowsOf<float> lines(Index worker, Index band) const {
    return {exponentials_ + (dx_ || d_weight_ ? band : worker) * most_rows_ * kStride, kStride};
  }

  // The distance between rows, and the place of an element, in an array laid out like the weight.
  Index stride() const { return transposed_ ? depth_ : classes_; }
  Index place(Index input, Index column) const {
    return transposed_ ? column * depth_ + input : input * classes_ + column;
  }

  // Packs these inputs by these classes of the weight, or with `across`, their transpose.
  RoundingMatrix pack(Index worker, Range inputs, Range classes, bool across) const {
    const Range down = across ? classes : inputs, along = across ? inputs : classes;
    const RoundingMatrix matrix(down.size(), along.size(), packed_ + worker * packed_floats_,
                                rounds_);
    const AnyRows from{Floats(call_.operands[1]) + place(inputs.begin, classes.begin), stride()};
    across != transposed_ ? matrix.pack_transposed(from) : matrix.pack(from);
    return matrix;
  }

  // out = left @ right, where `left` has `rows` rows, or is given as its transpose.
  static void multiply(AnyRows left, bool is_transposed, Index rows, const RoundingMatrix& right,
                       RowsOf<float> out, bool adding) {
    for (Index row = 0; row < rows; row += Matrix::kBlockRows) {
      const Index count = lesser(Matrix::kBlockRows, rows - row);
      is_transposed ? right.multiply_transposed(left.from_column(row), count, out.from(row), 0,
                                                right.width, adding)
                    : right.multiply(left.from(row), count, out.from(row), 0, right.width, adding);
    }
  }

  template <class F>
  void for_slabs(const F& f) const {
    const Index step = round_up(ceil_div(depth_, ceil_div(depth_, kSlab)), kStrip);
    for (Index k = 0; k < depth_; k += step) f(Range{k, lesser(depth_, k + step)});
  }

  void exponentiate(Index worker, Index band) const {
    const Range own = columns(band);
    const RowsOf<float> logits = lines(worker, band);
    for_slabs([&](Range inputs) {
      multiply({x_.data + inputs.begin, x_.stride}, false, rows_, pack(worker, inputs, own, false),
               logits, inputs.begin > 0);
    });
    const float* const bias = floats(call_.operands[2]) + own.begin;
    for (Index r = 0; r < rows_; ++r) {
      float* const line = logits[r];
      Vec peak = splat(-__FLT_MAX__), sum{}, total{};
      for_vectors(own.size(), [&](auto at) JN_LAMBDA {
        const Vec logit = at(line) + at(bias);
        const Vec inside = lane_numbers() < at.count ? logit : splat(-kInf);
        store(line + at.offset, inside);
        peak = larger(inside, peak), sum += logit;
      });
      if (label(r) >= own.begin && label(r) < own.end) picked_[r] = line[label(r) - own.begin];
      const float top = combine_lanes<QuickMax>(peak);
      for (Index k = 0; k < own.size(); k += kLanes) {
        const Vec e = exp_bounded(load(line + k) - top);
        store(line + k, e), total += e;
      }
      statistic(band, kTop)[r] = top, statistic(band, kTotal)[r] = combine_lanes<Sum>(total);
      statistic(band, kSum)[r] = combine_lanes<Sum>(sum);
    }
  }

  // Writes the losses. Each band's `kTotal` becomes the factor that normalises its exponentials.
  void normalize() const {
    for_vectors(rows_, [&](auto at) {
      Vec top = splat(-kInf), total{}, sum{};
      for (Index b = 0; b < bands_; ++b) top = larger(at(statistic(b, kTop)), top);
      const auto share = [&](Index b) { return exp_bounded(at(statistic(b, kTop)) - top); };
      for (Index b = 0; b < bands_; ++b) {
        total += share(b) * at(statistic(b, kTotal)), sum += at(statistic(b, kSum));
      }
      for (Index b = 0; b < bands_; ++b) at.set(statistic(b, kTotal), share(b) / total);
      const Vec logarithm = log(total);
      for (Index i = 0, r = at.offset; i < at.count; ++i, ++r) {
        const bool is_class = label(r) >= 0 && label(r) < classes_;
        float loss = logarithm[i] + (1 - smoothing_) * (is_class ? top[i] - picked_[r] : kNan);
        if (smoothing_) loss += smoothing_ * (top[i] - sum[i] / classes_);
        floats(call_.results[0])[numbers_[r]] = loss;
        float* const log_sum = floats(call_.results[1]) + 2 * numbers_[r];
        log_sum[0] = top[i], log_sum[1] = logarithm[i];
        g_[r] = is_class ? floats(call_.operands[4])[numbers_[r]] : kNan;
      }
    });
  }

  void pull_back(const PartialSums& dx) const {
    const RoundingMatrix x(rows_, depth_, packed_x_, rounds_);
    if (d_weight_ && transposed_) x.pack(x_);
    run_pieces(call_, lesser(workers_, dx.count), dx.count, [&](Index worker, Index run) {
      const Range bands = Range{0, bands_}.part(run, dx.count);
      if (dx_) fill(dx.sums(run), most_rows_ * depth_, 0);
      for (Index band = bands.begin; band < bands.end; ++band) {
        const Range own = columns(band);
        const RowsOf<const float> d_logits = differentiate(band);
        for_slabs([&](Range inputs) {
          if (!dx_) return;
          multiply(d_logits, false, rows_, pack(worker, inputs, own, true),
                   {dx.sums(run) + inputs.begin, depth_}, true);
        });
        if (!d_weight_) continue;
        const RowsOf<float> out{d_weight_ + place(0, own.begin), stride()};
        if (transposed_) {
          multiply(d_logits, true, own.size(), x, out, true);
        } else {
          const RoundingMatrix right(rows_, own.size(), packed_ + worker * packed_floats_, rounds_);
          right.pack(d_logits);
          multiply(x_, true, depth_, right, out, true);
        }
      }
    });
    if (!dx_) return;
    dx.add_up();
    for (Index r = 0; r < rows_; ++r) {
      copy(dx.sums(0) + r * depth_, dx_ + numbers_[r] * depth_, depth_);
    }
  }

  // Turns a band's exponentials into the gradient at its logits.
  RowsOf<float> differentiate(Index band) const {
    const Range own = columns(band);
    const RowsOf<float> d_logits = lines(0, band);
    for (Index r = 0; r < rows_; ++r) {
      float* const line = d_logits[r];
      const float factor = g_[r] * statistic(band, kTotal)[r], miss = g_[r] * smoothing_ / classes_;
      for_vectors(own.size(),
                  [=](auto at) JN_LAMBDA { at.set(line, at.streaming(line) * factor - miss); });
      if (label(r) >= own.begin && label(r) < own.end) {
        line[label(r) - own.begin] -= g_[r] * (1 - smoothing_);
      }
      if (d_bias_) add(line, d_bias_ + own.begin, own.size());
    }
    return d_logits;
  }

  const Call& call_;
  const bool rounds_, transposed_;
  const float smoothing_;
  const Index depth_, classes_, bands_;
  float *const dx_, *const d_weight_, *const d_bias_;
  Index most_rows_, workers_, packed_floats_;
  float *packed_, *packed_x_, *exponentials_;

  // The current block: the indices of its rows, their count, and a copy of them.
  const Index* numbers_;
  Index rows_;
  RowsOf<float> x_, statistics_;
  float *picked_, *g_;  // each row's logit at its label, and the gradient at its loss
};

void linear_cross_entropy(const Call& call, bool rounds) { LinearCrossEntropy(call, rounds).run(); }

}  // namespace
}  // namespace jaxnets
