// A head of attention whose mask is a few rules. A hidden key or value has no effect, even if it is
// NaN. After the operands of `attention_head.h` come:
//
//   seeds               uint32 (rows, 1, 2); empty without dropout
//   offsets             int32 (rows, 1, 1); empty for 0. Query i is at position i + offset, and
//                       sees the keys from the attribute "behind" before that to "ahead" after it
//   kept                bool (rows, 1, length)
//   segments            int32 (rows, time, 1); may be empty
//   key segments        int32 (rows, 1, length); may be empty
//   pairs               bool (rows, heads, (time or 1) * length); may be empty
//   bias                like `pairs`, added to the logits; may be empty
//   distance bias       (rows, heads, 2 * reach + 1), added to the logits by the key's position
//                       less the query's, which is clipped to the reach; may be empty
//
// Any of these may have one row, or one head, for all. A bias of -inf hides its key.
#pragma once

#include "attention_head.h"

namespace jaxnets {
namespace {

// The same hash as `mix` in `ops/dropout.py`.
JN_INLINE Bits mix(Bits bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return bits ^ bits >> 16;
}

class RuledHead : public Head {
 public:
  static constexpr int kOperands = 11, kDistanceBias = 10;
  static constexpr bool kHidesNan = true;

  RuledHead(const Call& call, const Array* operands, bool rounds)
      : Head(call, operands, call.number("behind") < kTile ? kTile / 4 : kTile, rounds),
        quiet(call.number("quiet")),
        behind_(call.number("behind")),
        ahead_(call.number("ahead")),
        gain_(call.number("gain")),
        threshold_(call.number("threshold")),
        masks_queries_(call.number("masks_queries")) {}

  void select(Index number) {
    Head::select(number);
    const int32_t* offset = operand<int32_t>(4);
    seeds_ = operand<uint32_t>(3), offset_ = offset ? *offset : 0, kept_ = operand<bool>(5);
    ids_ = operand<int32_t>(6), key_ids_ = operand<int32_t>(7);
    pairs_ = of_pairs<bool>(operands[8]), bias_ = of_pairs<float>(operands[9]);
    by_distance_ = of_head<float>(operands[kDistanceBias]);
  }

  // See `for_blocks`. Sequences that are packed end to end in the row are taken one at a time.
  template <class Pack, class Visit>
  void for_tiles(const Pack& pack, const Visit& visit) const {
    if (!ids_ || !is_sorted(ids_, time) || !is_sorted(key_ids_, length)) {
      return for_tiles({0, time}, {0, length}, pack, visit);
    }
    for (Index q = 0, k = 0; k < length;) {
      const int32_t id = key_ids_[k];
      while (q < time && ids_[q] < id) ++q;
      const Index first_query = q, first_key = k;
      while (q < time && ids_[q] == id) ++q;
      while (k < length && key_ids_[k] == id) ++k;
      for_tiles({first_query, q - first_query}, {first_key, k - first_key}, pack, visit);
    }
  }

  // Calls f(offset, logits, sees) for each vector of a query's products with the keys. `sees` marks
  // the visible ones.
  template <class F>
  JN_INLINE void along(Index query, Span keys, const float* products, const F& f) const {
    const bool* kept = kept_ + keys.first;
    const float* ids = ids_ ? reinterpret_cast<const float*>(key_ids_) + keys.first : nullptr;
    const int32_t id = ids ? ids_[query] : 0;
    const int32_t begin = visible_begin(query, keys), end = visible_end(query, keys);
    const Vec factor = splat(scale);
    float room[kTile];
    const float* const bias = has_bias() ? bias_of(query, keys, room) : nullptr;
    for_vectors(keys.count, [&](auto at) JN_LAMBDA {
      const Ints places = lane_numbers() + int32_t(at.offset);
      Ints sees = at(kept) & (places >= begin) & (places < end);
      if (ids) sees &= (Ints)at(ids) == id;  // the ids are loaded as bits
      Vec logits{};
      if (bias) logits = at(bias), sees &= logits != -kInf;
      multiply_add(logits, load(products + at.offset), factor);
      f(at.offset, sees ? logits : splat(-kInf), sees);
    });
  }

  // `results` are the gradients of the bias and of the distance bias. Each is empty if it is not
  // wanted, and otherwise has every row and head.
  void clear_bias_gradients(const Array* results) const {
    for (int i = 0; i < 2; ++i) {
      if (float* const own = of_head<float>(results[i])) fill(own, results[i].dims[2], 0);
    }
  }

  // Adds the gradients of a query's logits to those `results`.
  __attribute__((noinline)) void add_bias_gradients(const Array* results, Index query, Span keys,
                                                    const float* slopes) const {
    const auto sum = [](const float* from, Index count) {
      Vec sums{};
      for_vectors(count, [&](auto at) JN_LAMBDA { sums += at(from); });
      return combine_lanes<Sum>(sums);
    };
    if (results[0].elements) {
      add(slopes, of_pairs<float>(results[0])[query] + keys.first, keys.count);
    }
    if (float* const table = of_head<float>(results[1])) {
      const Distances d = distances(query, keys);
      table[0] += sum(slopes, d.begin);
      add(slopes + d.begin, table + d.entry, d.end - d.begin);
      table[d.last] += sum(slopes + d.end, keys.count - d.end);
    }
  }

  // Returns a function from an offset in the query's weights to that vector's dropout factors.
  auto dropout(Index query, Span keys) const {
    const uint32_t first = seeds_ ? seeds_[0] : 0, second = seeds_ ? seeds_[1] : 0;
    const uint32_t start = first + uint32_t((head_ * time + query) * length + keys.first);
    return [start, second, threshold = threshold_, gain = splat(gain_)](Index i) JN_LAMBDA {
      const Bits positions = (Bits)lane_numbers() + (start + uint32_t(i));
      return threshold ? (mix(mix(positions) ^ second) >= threshold ? gain : Vec{}) : gain;
    };
  }

  bool hides(Index query, Index key) const {
    if (float room; has_bias() && *bias_of(query, {key, 1}, &room) == -kInf) return true;
    return !kept_[key] || visible_begin(query, {key, 1}) >= visible_end(query, {key, 1}) ||
           (ids_ && ids_[query] != key_ids_[key]);
  }

  // Whether the logits and the weights are plain, and only `kept` hides any.
  bool has_only_kept_keys() const {
    for (int i = 3; i < kOperands; ++i) {
      if (i != 5 && operands[i].elements) return false;
    }
    return !masks_queries_ && behind_ >= time && ahead_ >= length;
  }

  const bool quiet;  // a quiet softmax has an extra logit of 0

 private:
  // The least and the greatest of some segment ids.
  struct Ids {
    Ids(const int32_t* ids, Span span) {
      if (!ids) low = high = 0;
      for (Index i = span.first; ids && i < span.first + span.count; ++i) {
        low = lesser(low, ids[i]), high = greater(high, ids[i]);
      }
    }
    bool overlaps(const Ids& other) const { return low <= other.high && other.low <= high; }
    int32_t low = INT32_MAX, high = INT32_MIN;
  };

  // The keys from `begin` to `end` of a span read the distance bias from `entry` on. Those before
  // them read its first entry, and those after them its `last`.
  struct Distances {
    Index begin, end, entry, last;
  };

  Distances distances(Index query, Span keys) const {
    const Index last = operands[kDistanceBias].dims[2] - 1;
    const Index first = keys.first - query - offset_ + last / 2;
    return {clamp(-first, 0, keys.count), clamp(last + 1 - first, 0, keys.count),
            clamp(first, 0, last), last};
  }

  bool has_bias() const { return pairs_.data || bias_.data || by_distance_; }

  // Returns all that is added to a query's logits, with -inf where `pairs` hides a key. It is
  // written to `room`, unless an operand holds it as it is.
  __attribute__((noinline)) const float* bias_of(Index query, Span keys, float* room) const {
    const float* const bias = bias_.data ? bias_[query] + keys.first : nullptr;
    const bool* const pairs = pairs_.data ? pairs_[query] + keys.first : nullptr;
    const float* line = bias;
    if (by_distance_) {
      const Distances d = distances(query, keys);
      line = by_distance_ + d.entry;
      if (d.end - d.begin < keys.count) {
        fill(room, d.begin, by_distance_[0]);
        copy(line, room + d.begin, d.end - d.begin);
        fill(room + d.end, keys.count - d.end, by_distance_[d.last]);
        line = room;
      }
    }
    const bool has_both = bias && by_distance_;
    if (!pairs && !has_both) return line;
    for_vectors(keys.count, [&](auto at) JN_LAMBDA {
      const Vec sum = has_both ? at(line) + at(bias) : line ? at(line) : Vec{};
      at.set(room, pairs ? (at(pairs) ? sum : splat(-kInf)) : sum);
    });
    return room;
  }

  static bool is_sorted(const int32_t* ids, Index count) {
    for (Index i = 1; i < count; ++i) {
      if (ids[i] < ids[i - 1]) return false;
    }
    return true;
  }

  Span without_trailing_padding(Span span) const {
    while (span.count && !kept_[span.first + span.count - 1]) --span.count;
    return span;
  }

  template <class Pack, class Visit>
  void for_tiles(Span all_queries, Span all_keys, const Pack& pack, const Visit& visit) const {
    if (masks_queries_) all_queries = without_trailing_padding(all_queries);
    all_keys.count = visible_end(all_queries.first + all_queries.count - 1, all_keys);
    for (Index k = visible_begin(all_queries.first, all_keys); k < all_keys.count; k += tile) {
      const Span keys =
          without_trailing_padding({all_keys.first + k, lesser(tile, all_keys.count - k)});
      const auto reach = [this, key_ids = Ids(key_ids_, keys)](Span queries, Span keys) {
        const Index end = visible_end(queries.first + queries.count - 1, keys);
        const bool is_near = end > visible_begin(queries.first, keys);
        return is_near && key_ids.overlaps(Ids(ids_, queries)) ? end : 0;
      };
      for_blocks(all_queries, keys, reach, pack, visit);
    }
  }

  template <class T>
  const T* operand(int index) const {
    const Array& array = operands[index];
    if (!array.elements) return nullptr;
    const Index row = array.dims[0] > 1 ? row_ : 0;
    return static_cast<const T*>(array.data) + row * array.dims[1] * array.dims[2];
  }

  // The causal and window rules let a query see [visible_begin, visible_end) of these keys.
  Index visible_begin(Index query, Span keys) const { return keys_before(query - behind_, keys); }
  Index visible_end(Index query, Span keys) const { return keys_before(query + ahead_ + 1, keys); }
  Index keys_before(Index query, Span keys) const {
    return clamp(query + offset_ - keys.first, 0, keys.count);
  }

  const Index behind_, ahead_;
  const float gain_;
  const uint32_t threshold_;
  const bool masks_queries_;  // whether `kept` applies to the queries too
  Index offset_;
  const uint32_t* seeds_;
  const bool* kept_;
  const int32_t *ids_, *key_ids_;
  RowsOf<bool> pairs_;
  RowsOf<float> bias_;
  const float* by_distance_;
};

}  // namespace
}  // namespace jaxnets
