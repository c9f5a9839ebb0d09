// A head of attention whose mask is an array. It computes, to the letter,
//
//   softmax(where(mask, logits + bias, fill)) * factors @ value
//
// So a query that sees no key gets the average of the values, and a weight of 0 does not hide a
// NaN. Keys are skipped only where a bound on the logits proves that their weights are exactly 0.
//
// After the operands of `attention_head.h` come the mask (bool), the bias and the factors. Each is
// empty, or (rows or 1, heads or 1, (time or 1) * length).
#pragma once

#include "attention_head.h"

namespace jaxnets {
namespace {

class ExplicitHead : public Head {
 public:
  static constexpr int kOperands = 6;
  static constexpr bool kHidesNan = false;
  static constexpr bool quiet = false;

  ExplicitHead(const Call& call, const Array* operands, bool rounds)
      : Head(call, operands, kTile, rounds), fill_(call.number("fill")) {}

  void select(Index number) {
    Head::select(number);
    mask_ = of_pairs<bool>(operands[3]), bias_ = of_pairs<float>(operands[4]);
    factors_ = of_pairs<float>(operands[5]);
  }

  template <class Pack, class Visit>
  void for_tiles(const Pack& pack, const Visit& visit) const {
    const bool may_skip = (mask_.data || bias_.data) && !factors_.data && length > 2 * kLanes;
    const float bound = may_skip && packs_keys() ? largest_logit() : kNan;
    // A logit from an entry below `cut` is over 100 less than one from an entry above -bound.
    const float cut = -4 * bound - 200;
    const bool skips = cut > -kInf && (bias_.data || fill_ < cut);
    const Range unsure = skips ? queries_without(-bound) : Range{0, time};
    const auto reach = [&](Span queries, Span keys) {
      const bool is_sure =
          queries.first >= unsure.end || queries.first + queries.count <= unsure.begin;
      return is_sure ? keys_until_below(cut, queries, keys) : keys.count;
    };
    for (Index k = 0; k < length; k += tile) {
      for_blocks({0, time}, {k, lesser(tile, length - k)}, reach, pack, visit);
    }
  }

  template <class F>
  JN_INLINE void along(Index query, Span keys, const float* products, const F& f) const {
    const bool* mask = mask_.data ? mask_[query] + keys.first : nullptr;
    const float* bias = bias_.data ? bias_[query] + keys.first : nullptr;
    const Vec factor = splat(scale), fill = splat(fill_);
    for_vectors(keys.count, [&](auto at) JN_LAMBDA {
      const Ints exists = lane_numbers() < at.count, sees = mask ? at(mask) : exists;
      Vec logits = bias ? at(bias) : Vec{};
      multiply_add(logits, load(products + at.offset), factor);
      f(at.offset, sees ? logits : exists ? fill : splat(-kInf), sees);
    });
  }

  auto dropout(Index query, Span keys) const {
    const float* factors = factors_.data ? factors_[query] + keys.first : nullptr;
    return [factors, count = keys.count](Index i) JN_LAMBDA {
      if (!factors) return splat(1.0f);
      return i + kLanes <= count ? load(factors + i) : load(factors + i, count - i);
    };
  }

  static bool hides(Index, Index) { return false; }
  static void clear_bias_gradients(const Array*) {}
  static void add_bias_gradients(const Array*, Index, Span, const float*) {}

 private:
  // A bound on the logits' magnitude, before the bias. It is not finite if an operand is not.
  float largest_logit() const {
    const auto largest = [&](const Array& array) {
      Ints top{};  // as integers, magnitudes keep their order, and NaN comes last
      for_values(array, {0, array.dims[1]}, [&](Vec v) JN_LAMBDA {
        const Ints bits = (Ints)v & INT32_MAX;
        top = bits > top ? bits : top;
      });
      return combine_lanes<Max>((Vec)top);
    };
    // The backward kernel also has the output's gradient and the output.
    const Array *g = operands + kOperands, *output = g + 1;
    const bool is_finite =
        g->data ? this->is_finite(*g, {0, time}) && this->is_finite(*output, {0, time})
                : this->is_finite(operands[2], {0, length});
    if (!is_finite) return kNan;
    return largest(operands[0]) * largest(operands[1]) * size * __builtin_fabsf(scale);
  }

  // A query's entries for the keys from `first` on: the bias or 0, or the fill where it is masked.
  template <class At>
  JN_INLINE Vec entries(Index query, Index first, At at) const {
    const Vec bias = bias_.data ? at(bias_[query] + first) : Vec{};
    const Vec own = mask_.data ? (at(mask_[query] + first) ? bias : splat(fill_)) : bias;
    return lane_numbers() < at.count ? own : splat(-kInf);
  }

  // Returns whether test(entries) holds in any lane, for these queries and the vector of keys.
  template <class Test>
  JN_INLINE bool any(Span queries, Index first, Index end, const Test& test) const {
    const bool varies = mask_.stride || bias_.stride;
    Ints found{};
    for_vectors(lesser<Index>(kLanes, end - first), [&](auto at) JN_LAMBDA {
      for (Index i = 0; i < (varies ? queries.count : 1); ++i) {
        found |= test(entries(queries.first + i, first, at));
      }
    });
    return combine_lanes<Sum>(found ? splat(1.0f) : Vec{}) != 0;
  }

  // A range that covers the queries which have no entry of `least` or more.
  Range queries_without(float least) const {
    Range range{time, 0};
    for (Index q = 0; q < time; ++q) {
      Index k = 0;
      while (k < length && !any({q, 1}, k, length, [=](Vec v) { return v >= least; })) k += kLanes;
      if (k >= length) range = {lesser(range.begin, q), q + 1};
    }
    return range;
  }

  // The number of keys, in whole vectors, after which these queries' entries are all below `cut`.
  Index keys_until_below(float cut, Span queries, Span keys) const {
    const auto matters = [=](Vec v) { return ~(v < cut); };
    Index count = round_up(keys.count, kLanes);
    while (count && !any(queries, keys.first + count - kLanes, keys.first + keys.count, matters)) {
      count -= kLanes;
    }
    return lesser(count, keys.count);
  }

  const float fill_;
  RowsOf<bool> mask_;
  RowsOf<float> bias_, factors_;
};

}  // namespace
}  // namespace jaxnets
