// Multi-head attention in float32, one head of one sequence at a time.
//
// A head's keys and values are packed once, in tiles of up to 256, and each tile is multiplied by
// every block of 48 queries that sees some of it; other blocks are skipped. The forward kernel is
// an online softmax: it rescales a query's output as the largest logit (`top`) grows, and saves
// that logit and the sum of exponentials (`total`) for the backward kernel.
//
// The attention weights exist only in cache, and scratch space does not grow with the length. Heads
// are read in place, so nothing is transposed in memory. Sequences that are packed end to end in
// one row are processed one at a time. With fewer than four queries, as in decoding, the logits
// and the output are computed from unpacked keys and values.
#pragma once

#include "../gemm.h"

namespace jaxnets {
namespace {

// The same hash as `mix` in `ops/dropout.py`.
JN_INLINE Bits mix(Bits bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return bits ^ bits >> 16;
}

struct Span {
  Index first, count;
};

// One head of one sequence. The operands of both kernels begin:
//
//   query               (rows, time, features)
//   key, value          (rows, length, features / group): neighbouring heads share them
//   seeds               uint32 (rows, 1, 2)
//   offsets             int32 (rows, 1, 1): query i is at position i + offset, and sees the keys
//                       from the attribute "behind" before that one to "ahead" after it
//   kept                bool (rows, 1, length)
//   segments            int32 (rows, time, 1); may be empty
//   key segments        int32 (rows, 1, length); may be empty
class Head {
 public:
  static constexpr Index kBlock = 48;  // queries
  static constexpr Index kTile = 256;  // keys

  explicit Head(const Call& call)
      : time(call.operands[0].dims[1]),
        length(call.operands[1].dims[1]),
        heads(call.number("heads")),
        size(call.operands[0].dims[2] / heads),
        group(call.operands[0].dims[2] / call.operands[1].dims[2]),
        block(lesser(kBlock, time)),
        tile(lesser(call.number("behind") < kTile ? kTile / 4 : kTile, length)),
        scale(call.number("scale")),
        call_(call),
        behind_(call.number("behind")),
        ahead_(call.number("ahead")),
        gain_(call.number("gain")),
        threshold_(call.number("threshold")),
        masks_queries_(call.number("masks_queries")) {}

  // A bump allocator over a worker's scratch space. With null `data` it only measures the total.
  struct Scratch {
    float* data;
    Index used = 0;

    float* take(Index floats) { return used += floats, data ? data + used - floats : nullptr; }
    float* matrix(Index depth, Index width) { return take(Matrix::floats(depth, width)); }
    RowsOf<float> rows(Index count, Index width) {
      return {take(count * padded(width)), padded(width)};
    }
  };

  // Calls f(head, buffers) for every head, with a `Buffers` made from a worker's scratch space.
  // With `by_group`, the heads that share keys come one after another on one thread.
  template <class Buffers, class F>
  static void for_each(const Call& call, bool by_group, const F& f) {
    const Head first(call);
    const Index each = by_group ? first.group : 1;
    const Index pieces = call.operands[0].dims[0] * first.heads / each;
    const Index workers = count_workers(call, pieces, 2 * call.operands[0].elements * first.length);
    Scratch counter{nullptr};
    Buffers{first, counter};
    float* const memory = call.scratch(workers * counter.used);
    run_pieces(call, workers, pieces, [&](Index worker, Index piece) {
      for (Index number = piece * each; number < (piece + 1) * each; ++number) {
        Head head = first;
        head.row_ = number / head.heads, head.head_ = number % head.heads;
        Scratch scratch{memory + worker * counter.used};
        f(head, Buffers{head, scratch});
      }
    });
  }

  bool packs_keys() const { return time >= 4; }
  bool begins_group() const { return head_ % group == 0; }

  // This head's columns of an array like the query or the key.
  RowsOf<float> of(const Array& array) const {
    const Index width = array.dims[2], own = width == heads * size ? head_ : head_ / group;
    return {floats(array) + row_ * array.dims[1] * width + own * size, width};
  }
  // This head's line of an array (rows, heads, time).
  float* line_of(const Array& array) const { return floats(array) + (row_ * heads + head_) * time; }

  void clear(const Array& array) const {
    const RowsOf<float> rows = of(array);
    for (Index r = 0; r < array.dims[1]; ++r) {
      for_vectors(size, [=](auto at) JN_LAMBDA { at.set(rows[r], Vec{}); });
    }
  }

  // Calls pack(keys) for each tile of keys that some query sees, and then visit(queries, keys) for
  // each block of queries that sees some of it. The keys end at the last one that the block sees.
  template <class Pack, class Visit>
  void for_tiles(const Pack& pack, const Visit& visit) const {
    const int32_t *ids = segments(), *key_ids = key_segments();
    if (!ids || !is_sorted(ids, time) || !is_sorted(key_ids, length)) {
      return for_tiles({0, time}, {0, length}, pack, visit);
    }
    for (Index q = 0, k = 0; k < length;) {
      const int32_t id = key_ids[k];
      while (q < time && ids[q] < id) ++q;
      const Index first_query = q, first_key = k;
      while (q < time && ids[q] == id) ++q;
      while (k < length && key_ids[k] == id) ++k;
      for_tiles({first_query, q - first_query}, {first_key, k - first_key}, pack, visit);
    }
  }

  // Packs rows of the query, the key or the value, with zeros for each that holds a NaN or an
  // infinity: a weight of 0 would not hide those. Calls left_out(row) for such rows.
  template <class F>
  Matrix pack_finite(const Array& array, Span span, float* memory, const F& left_out) const {
    const Matrix matrix(span.count, size, memory);
    const RowsOf<float> rows = of(array).from(span.first);
    matrix.pack(rows, nullptr);
    if (is_finite(rows, span.count)) return matrix;
    for (Index r = 0; r < span.count; ++r) {
      if (!is_finite(rows.from(r), 1)) matrix.clear_row(r), left_out(span.first + r);
    }
    return matrix;
  }

  Matrix pack_transposed(const Array& array, Span keys, float* memory) const {
    const Matrix matrix(size, keys.count, memory);
    matrix.pack_transposed(of(array).from(keys.first));
    return matrix;
  }

  // out[k] = query . key[k], with no packing. `out` has room for whole vectors. Both kernels must
  // round a logit alike, since the last bit of a large one changes its exponential entirely.
  __attribute__((noinline)) void dot_keys(const float* query, Span keys, float* out) const {
    const RowsOf<float> rows = of(call_.operands[1]).from(keys.first);
    for (Index k = 0; k < keys.count; k += 4) {
      Vec sums[4] = {};
      for_vectors(size, [&](auto at) JN_LAMBDA {
        repeat<4>([&](int i) JN_LAMBDA {
          sums[i] += at(query) * at(rows[lesser(k + i, keys.count - 1)]);
        });
      });
      const Vec four = combine_lanes_of_four<Sum>(sums);
      std::memcpy(out + k, &four, 4 * sizeof(float));
    }
  }

  // out += weights @ value, with no packing, over those of the keys that the query sees.
  void add_values(Index query, const float* weights, Span keys, float* out) const {
    const RowsOf<float> rows = of(call_.operands[2]).from(keys.first);
    for (Index k = 0; k < keys.count; ++k) {
      const float weight = weights[k], *const row = rows[k];
      if (weight == 0 && !sees(query, keys.first + k)) continue;
      for_vectors(size, [=](auto at) JN_LAMBDA { at.set(out, at(out) + weight * at(row)); });
    }
  }

  // Calls f(offset, sees) for each vector of a query's logits; `sees` marks the visible keys.
  template <class F>
  JN_INLINE void along(Index query, Span keys, const F& f) const {
    const bool* kept = this->kept() + keys.first;
    const bool has_ids = segments();
    const float* ids = has_ids ? reinterpret_cast<const float*>(key_segments()) + keys.first : 0;
    const int32_t id = has_ids ? segments()[query] : 0;
    const int32_t begin = visible_begin(query, keys), end = visible_end(query, keys);
    for_vectors(keys.count, [&](auto at) JN_LAMBDA {
      const Ints places = lane_numbers() + int32_t(at.offset);
      const Ints sees = at(kept) & (places >= begin) & (places < end);
      f(at.offset, has_ids ? sees & ((Ints)at(ids) == id) : sees);  // the ids are loaded as bits
    });
  }

  // Returns a function from an offset in the query's weights to that vector's dropout factors.
  auto dropout(Index query, Span keys) const {
    const uint32_t* seeds = operand<uint32_t>(3, 2);
    const uint32_t start = seeds[0] + uint32_t((head_ * time + query) * length + keys.first);
    return
        [start, second = seeds[1], threshold = threshold_, gain = splat(gain_)](Index i) JN_LAMBDA {
          const Bits positions = (Bits)lane_numbers() + (start + uint32_t(i));
          return threshold ? (mix(mix(positions) ^ second) >= threshold ? gain : Vec{}) : gain;
        };
  }

  const Index time, length, heads, size, group, block, tile;
  const float scale;

 private:
  // The least and the greatest of some segment ids.
  struct Range {
    Range(const int32_t* ids, Span span) {
      if (!ids) low = high = 0;
      for (Index i = span.first; ids && i < span.first + span.count; ++i) {
        low = lesser(low, ids[i]), high = greater(high, ids[i]);
      }
    }
    bool overlaps(const Range& other) const { return low <= other.high && other.low <= high; }
    int32_t low = INT32_MAX, high = INT32_MIN;
  };

  bool is_finite(RowsOf<float> rows, Index count) const {
    Ints found{};
    for (Index r = 0; r < count; ++r) {
      for_vectors(size, [&](auto at) JN_LAMBDA { found |= (Ints)(at(rows[r]) * 0.0f); });
    }
    return combine_lanes<Sum>((Vec)found) == 0;
  }

  bool sees(Index query, Index key) const {
    return kept()[key] && visible_begin(query, {key, 1}) < visible_end(query, {key, 1}) &&
           (!segments() || segments()[query] == key_segments()[key]);
  }

  static bool is_sorted(const int32_t* ids, Index count) {
    for (Index i = 1; i < count; ++i) {
      if (ids[i] < ids[i - 1]) return false;
    }
    return true;
  }

  Span without_trailing_padding(Span span) const {
    while (span.count && !kept()[span.first + span.count - 1]) --span.count;
    return span;
  }

  template <class Pack, class Visit>
  void for_tiles(Span all_queries, Span all_keys, const Pack& pack, const Visit& visit) const {
    if (masks_queries_) all_queries = without_trailing_padding(all_queries);
    all_keys.count = visible_end(all_queries.first + all_queries.count - 1, all_keys);
    for (Index k = visible_begin(all_queries.first, all_keys); k < all_keys.count; k += tile) {
      const Span keys =
          without_trailing_padding({all_keys.first + k, lesser(tile, all_keys.count - k)});
      const Range key_ids(key_segments(), keys);
      bool packed = false;
      for (Index q = 0; q < all_queries.count; q += block) {
        const Span queries{all_queries.first + q, lesser(block, all_queries.count - q)};
        const Index seen = visible_end(queries.first + queries.count - 1, keys);
        if (seen <= visible_begin(queries.first, keys)) continue;
        if (!key_ids.overlaps(Range(segments(), queries))) continue;
        if (!packed) pack(keys), packed = true;
        visit(queries, Span{keys.first, seen});
      }
    }
  }

  template <class T>
  const T* operand(int index, Index per_row) const {
    const Array& array = call_.operands[index];
    return array.elements ? static_cast<const T*>(array.data) + row_ * per_row : nullptr;
  }
  const bool* kept() const { return operand<bool>(5, length); }
  const int32_t* segments() const { return operand<int32_t>(6, time); }
  const int32_t* key_segments() const { return operand<int32_t>(7, length); }

  // The causal and window rules let a query see [visible_begin, visible_end) of these keys.
  Index visible_begin(Index query, Span keys) const { return keys_before(query - behind_, keys); }
  Index visible_end(Index query, Span keys) const { return keys_before(query + ahead_ + 1, keys); }
  Index keys_before(Index query, Span keys) const {
    return clamp(query + *operand<int32_t>(4, 1) - keys.first, 0, keys.count);
  }

  const Call& call_;
  const Index behind_, ahead_;
  const float gain_;
  const uint32_t threshold_;
  const bool masks_queries_;  // whether `kept` applies to the queries too
  Index row_ = 0, head_ = 0;
};

JN_INLINE float reciprocal_or_zero(float total) { return total == 0.0f ? 0.0f : 1.0f / total; }

// (the operands of `Head`) -> the output (like the query), `top` and `total`, (rows, heads, time)
void attention(const Call& call) {
  struct Buffers {
    Buffers(const Head& h, Head::Scratch& scratch)
        : keys(scratch.matrix(h.size, h.tile)),
          values(scratch.matrix(h.tile, h.size)),
          weights(scratch.rows(h.block, h.tile)),
          sums(scratch.rows(h.block, h.size)) {}
    float *keys, *values;
    RowsOf<float> weights, sums;
  };
  const bool quiet = call.number("quiet");  // a quiet softmax has an extra logit of 0
  Head::for_each<Buffers>(call, false, [&](const Head& h, const Buffers& b) {
    const RowsOf<const float> query = h.of(call.operands[0]);
    const RowsOf<float> output = h.of(call.results[0]);
    float *tops = h.line_of(call.results[1]), *totals = h.line_of(call.results[2]);
    for (Index q = 0; q < h.time; ++q) tops[q] = quiet ? 0.0f : -__FLT_MAX__, totals[q] = quiet;
    h.clear(call.results[0]);

    const bool packs = h.packs_keys();
    Matrix keys_transposed, values;
    Index left_out[Head::kTile], left_out_count = 0;  // the keys whose values are not in `values`
    const auto pack = [&](Span keys) {
      if (!packs) return;
      keys_transposed = h.pack_transposed(call.operands[1], keys, b.keys);
      left_out_count = 0;
      values = h.pack_finite(call.operands[2], keys, b.values,
                             [&](Index key) { left_out[left_out_count++] = key; });
    };
    h.for_tiles(pack, [&](Span queries, Span keys) {
      const Index columns = round_up(keys.count, kLanes);
      if (packs)
        keys_transposed.multiply(query.from(queries.first), queries.count, b.weights, 0, columns);
      float old_share[Head::kBlock], new_share[Head::kBlock];
      for (Index i = 0, q = queries.first; i < queries.count; ++i, ++q) {
        float* line = b.weights[i];
        if (!packs) h.dot_keys(query[q], keys, line);
        const float scale = h.scale;
        Vec peak = splat(tops[q]), sum{};
        h.along(q, keys, [&](Index k, Ints sees) JN_LAMBDA {
          const Vec logit = sees ? load(line + k) * scale : splat(-kInf);
          store(line + k, logit);
          peak = larger(logit, peak);
        });
        const float top = combine_lanes<QuickMax>(peak);
        const auto factor = h.dropout(q, keys);
        for (Index k = 0; k < keys.count; k += kLanes) {
          const Vec e = exp_bounded(load(line + k) - top);
          store(line + k, e * factor(k));
          sum += e;
        }
        const float before = totals[q] ? totals[q] * exp_bounded(splat(tops[q] - top))[0] : 0.0f;
        tops[q] = top, totals[q] = before + combine_lanes<Sum>(sum);
        new_share[i] = reciprocal_or_zero(totals[q]), old_share[i] = before * new_share[i];
        if (!packs) h.add_values(q, line, keys, fill(b.sums[i], h.size, 0));
      }
      if (packs) {
        values.rows(0, keys.count)
            .multiply(RowsOf<const float>(b.weights), queries.count, b.sums, 0,
                      values.whole_width());
      }
      for (Index i = 0; i < queries.count; ++i) {
        float *out = output[queries.first + i], *sums = b.sums[i];
        for (Index j = 0; j < left_out_count && left_out[j] < keys.first + keys.count; ++j) {
          h.add_values(queries.first + i, b.weights[i] + left_out[j] - keys.first, {left_out[j], 1},
                       sums);
        }
        for_vectors(h.size, [&](auto at) JN_LAMBDA {
          at.set(out, at(out) * old_share[i] + at(sums) * new_share[i]);
        });
      }
    });
  });
}

// (the operands of `Head`, the output's gradient, the three results of `attention`) -> the
// gradients of the query, the key and the value
void attention_backward(const Call& call) {
  struct Buffers {
    Buffers(const Head& h, Head::Scratch& scratch)
        : keys_transposed(scratch.matrix(h.size, h.tile)),
          values_transposed(scratch.matrix(h.size, h.tile)),
          keys(scratch.matrix(h.tile, h.size)),
          block(scratch.matrix(h.block, h.size)),
          weights(scratch.rows(h.block, h.tile)),
          d_logits(scratch.rows(h.block, h.tile)) {}
    float *keys_transposed, *values_transposed, *keys, *block;
    RowsOf<float> weights, d_logits;
  };
  Head::for_each<Buffers>(call, true, [&](const Head& h, const Buffers& b) {
    const RowsOf<const float> query = h.of(call.operands[0]), g = h.of(call.operands[8]);
    const RowsOf<const float> output = h.of(call.operands[9]);
    const float *tops = h.line_of(call.operands[10]), *totals = h.line_of(call.operands[11]);
    for (int i = 0; i < (h.begins_group() ? 3 : 1); ++i) h.clear(call.results[i]);

    // A query or a key that is not finite reaches the gradients through the logits that it is in.
    const auto ignore = [](Index) {};
    const bool packs = h.packs_keys();
    Matrix keys_transposed, values_transposed, keys_packed;
    const auto pack = [&](Span keys) {
      if (packs) keys_transposed = h.pack_transposed(call.operands[1], keys, b.keys_transposed);
      values_transposed = h.pack_transposed(call.operands[2], keys, b.values_transposed);
      keys_packed = h.pack_finite(call.operands[1], keys, b.keys, ignore);
    };
    h.for_tiles(pack, [&](Span queries, Span keys) {
      const Index columns = round_up(keys.count, kLanes);
      if (packs)
        keys_transposed.multiply(query.from(queries.first), queries.count, b.weights, 0, columns);
      values_transposed.multiply(g.from(queries.first), queries.count, b.d_logits, 0, columns);
      for (Index i = 0, q = queries.first; i < queries.count; ++i, ++q) {
        // Softmax's backward pass needs sum(weights * their gradients), which is g . output.
        Vec products{};
        for_vectors(h.size, [&](auto at) JN_LAMBDA { products += at(g[q]) * at(output[q]); });
        const float dot = combine_lanes<Sum>(products), scale = h.scale;
        const float top = tops[q], share = reciprocal_or_zero(totals[q]);
        float *weights = b.weights[i], *d_logits = b.d_logits[i];
        if (!packs) h.dot_keys(query[q], keys, weights);
        const auto factor = h.dropout(q, keys);
        h.along(q, keys, [&](Index k, Ints sees) JN_LAMBDA {
          const Vec logit = sees ? load(weights + k) * scale : splat(-kInf), kept = factor(k);
          const Vec weight = exp_bounded(logit - top) * share;
          store(weights + k, sees ? weight * kept : Vec{});
          store(d_logits + k, sees ? (load(d_logits + k) * kept - dot) * weight * scale : Vec{});
        });
      }
      keys_packed.rows(0, keys.count)
          .multiply(RowsOf<const float>(b.d_logits), queries.count,
                    h.of(call.results[0]).from(queries.first), 0, h.size, true);
      const auto add_transposed = [&](const Array& result, RowsOf<float> left, Matrix right) {
        right.multiply(ColumnsOf{left.data, left.stride}, keys.count, h.of(result).from(keys.first),
                       0, h.size, true);
      };
      add_transposed(call.results[1], b.d_logits,
                     h.pack_finite(call.operands[0], queries, b.block, ignore));
      const Matrix g_packed(queries.count, h.size, b.block);
      g_packed.pack(g.from(queries.first), nullptr);
      add_transposed(call.results[2], b.weights, g_packed);
    });
  });
}

}  // namespace
}  // namespace jaxnets
