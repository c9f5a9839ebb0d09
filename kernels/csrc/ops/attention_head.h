// One head of one sequence, and the two ways of saying which keys its queries see. `attention.h`
// has the arithmetic. The operands of its kernels begin:
//
//   query               (rows, time, features)
//   key, value          (rows, length, features / group): neighbouring heads share them
//
// If the products round, these three may all be bfloat16, and the output and its gradient with
// them.
#pragma once

#include "../gemm_bfloat16.h"

namespace jaxnets {
namespace {

struct Span {
  Index first, count;
};

// A bump allocator over a worker's scratch space. With null `data` it only measures the total.
struct Arena {
  float* data;
  Index used = 0;

  float* take(Index floats) { return used += floats, data ? data + used - floats : nullptr; }
  float* matrix(Index depth, Index width) { return take(RoundingMatrix::floats(depth, width)); }
  RowsOf<float> rows(Index count, Index width) {
    return {take(count * padded(width)), padded(width)};
  }
};

class Head {
 public:
  static constexpr Index kBlock = 48;  // queries
  static constexpr Index kTile = 256;  // keys

  Head(const Call& call, const Array* operands, Index most_keys, bool rounds)
      : operands(operands),
        rows(operands[0].dims[0]),
        time(operands[0].dims[1]),
        length(operands[1].dims[1]),
        heads(call.number("heads")),
        size(operands[0].dims[2] / heads),
        group(operands[0].dims[2] / operands[1].dims[2]),
        block(lesser(kBlock, time)),
        tile(lesser(most_keys, length)),
        scale(call.number("scale")),
        rounds(rounds) {}

  void select(Index number) { row_ = number / heads, head_ = number % heads; }

  bool packs_keys() const { return time >= 4; }
  bool begins_group() const { return head_ % group == 0; }

  // This head's columns of an operand like the query or the key, and of such a result.
  AnyRows read(const Array& array) const { return {Floats(array) + start(array), array.dims[2]}; }
  RowsOf<float> of(const Array& array) const {
    return {floats(array) + start(array), array.dims[2]};
  }
  // This head's line of an array (rows, heads, time).
  float* line_of(const Array& array) const { return floats(array) + (row_ * heads + head_) * time; }

  void clear(const Array& array) const {
    const RowsOf<float> own = of(array);
    for (Index r = 0; r < array.dims[1]; ++r) fill(own[r], size, 0);
  }

  // Calls f(vector) for all of these rows of an operand.
  template <class F>
  JN_INLINE void for_values(const Array& array, Span span, const F& f) const {
    const AnyRows own = read(array);
    own[span.first].visit([&](const auto* row) JN_LAMBDA {
      for (Index r = 0; r < span.count; ++r, row += own.stride) {
        for_vectors(size, [&](auto at) JN_LAMBDA { f(at(row)); });
      }
    });
  }

  // A value that may round to infinity does not count as finite.
  bool is_finite(const Array& array, Span span) const {
    const float gain = rounds ? 1 + 0x1p-8f : 1;
    Ints found{};
    for_values(array, span, [&](Vec v) JN_LAMBDA { found |= (Ints)(v * gain * 0.0f); });
    return combine_lanes<Sum>((Vec)found) == 0;
  }

  // Returns a vector as a product reads it.
  JN_INLINE Vec operand_of(Vec v) const { return rounds ? round_to_bfloat16(v) : v; }

  RoundingMatrix pack(const Array& array, Span span, float* memory) const {
    const RoundingMatrix matrix(span.count, size, memory, rounds);
    matrix.pack(read(array).from(span.first));
    return matrix;
  }

  RoundingMatrix pack_transposed(const Array& array, Span keys, float* memory) const {
    const RoundingMatrix matrix(size, keys.count, memory, rounds);
    matrix.pack_transposed(read(array).from(keys.first));
    return matrix;
  }

  // out[k] = query . key[k], with no packing. `out` has room for whole vectors. Both kernels must
  // round a logit alike, since the last bit of a large one changes its exponential entirely.
  __attribute__((noinline)) void dot_keys(Index query, Span keys, float* out) const {
    const AnyRows own = read(operands[1]).from(keys.first);
    read(operands[0])[query].visit([&](const auto* left) JN_LAMBDA {
      const auto* const first = static_cast<decltype(left)>(own.data.data);
      for (Index k = 0; k < keys.count; k += 4) {
        Vec sums[4] = {};
        for_vectors(size, [&](auto at) JN_LAMBDA {
          const Vec factor = operand_of(at(left));
          repeat<4>([&](int i) JN_LAMBDA {
            sums[i] += factor * operand_of(at(first + lesser(k + i, keys.count - 1) * own.stride));
          });
        });
        const Vec four = combine_lanes_of_four<Sum>(sums);
        std::memcpy(out + k, &four, 4 * sizeof(float));
      }
    });
  }

  const Array* const operands;
  const Index rows, time, length, heads, size, group, block, tile;
  const float scale;
  const bool rounds;  // whether the products round their operands to bfloat16

 protected:
  // Calls pack(keys) for each tile of keys that some query sees, and then visit(queries, keys) for
  // each block of queries that sees some of it. reach(queries, keys) gives the number of the tile's
  // keys up to the last one that the block sees, and the visit ends there.
  template <class Reach, class Pack, class Visit>
  void for_blocks(Span all_queries, Span keys, const Reach& reach, const Pack& pack,
                  const Visit& visit) const {
    bool packed = false;
    for (Index q = 0; q < all_queries.count; q += block) {
      const Span queries{all_queries.first + q, lesser(block, all_queries.count - q)};
      const Index seen = reach(queries, keys);
      if (!seen) continue;
      if (!packed) pack(keys), packed = true;
      visit(queries, Span{keys.first, seen});
    }
  }

  Index start(const Array& array) const {
    const Index width = array.dims[2], own = width == heads * size ? head_ : head_ / group;
    return row_ * array.dims[1] * width + own * size;
  }

  // This head's line of an array (rows or 1, heads or 1, any), or null if the array is empty.
  template <class T>
  T* of_head(const Array& array) const {
    if (!array.elements) return nullptr;
    const Index row = array.dims[0] > 1 ? row_ : 0, head = array.dims[1] > 1 ? head_ : 0;
    return static_cast<T*>(array.data) + (row * array.dims[1] + head) * array.dims[2];
  }

  // The same for a line of (time or 1) * length entries, as a row for each query.
  template <class T>
  RowsOf<T> of_pairs(const Array& array) const {
    return {of_head<T>(array), array.elements && array.dims[2] > length ? length : 0};
  }

  Index row_ = 0, head_ = 0;
};

// The same hash as `mix` in `ops/dropout.py`.
JN_INLINE Bits mix(Bits bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return bits ^ bits >> 16;
}

// A head whose mask is a few rules. A hidden key or value has no effect, even if it is NaN. The
// further operands are:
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

// A head that computes `softmax(where(mask, logits + bias, fill)) * factors @ value` to the letter:
// a query that sees no key gets the average of the values, and a weight of 0 does not hide a NaN.
// The further operands are the mask (bool), the bias and the factors. Each is empty, or
// (rows or 1, heads or 1, (time or 1) * length).
//
// Keys are skipped only where a bound on the logits proves that their weights are exactly 0.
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

  // The number of keys, in whole vectors, after which all of these queries' entries are below
  // `cut`.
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
