// Multi-head attention, one head of one sequence at a time. The class `H` is a `RuledHead` or an
// `ExplicitHead`, whose headers describe the operands.
//
// A head's keys and values are packed once, in tiles of up to 256, and each tile is multiplied by
// every block of 48 queries that sees some of it; other blocks are skipped. The forward kernel is
// an online softmax: it rescales a query's output as the largest logit (`top`) grows, and saves
// that logit and the sum of exponentials (`total`) for the backward kernel.
//
// The attention weights exist only in cache, and scratch space does not grow with the length. Heads
// are read in place, so nothing is transposed in memory. With fewer than four queries, the logits
// and the output are computed from unpacked keys and values.
#pragma once

#include "explicit_head.h"
#include "ruled_head.h"

namespace jaxnets {
namespace {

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

// Calls f(head, buffers) for every head, with a `Buffers` made from a worker's scratch space. With
// `by_group`, the heads that share keys come one after another on one thread. `keys` is the most
// that a query sees.
template <class Buffers, class H, class F>
void for_heads(const Call& call, const H& first, bool by_group, Index keys, const F& f) {
  constexpr Index kKeysPerQuery = 32;  // a query's own costs equal those of this many keys
  const Index each = by_group ? first.group : 1, pieces = first.rows * first.heads / each;
  const Index products = 2 * first.operands[0].elements * (keys + kKeysPerQuery);
  const Index workers = count_workers(call, pieces, products);
  Arena counter{nullptr};
  Buffers{first, counter};
  float* const memory = call.scratch(workers * counter.used);
  run_pieces(call, workers, pieces, [&](Index worker, Index piece) {
    H head = first;
    for (Index number = piece * each; number < (piece + 1) * each; ++number) {
      head.select(number);
      Arena arena{memory + worker * counter.used};
      f(head, Buffers{head, arena});
    }
  });
}

// Packs rows of the query, the key or the value. If the head hides NaN, each row that holds a NaN
// or an infinity becomes zeros, as a weight of 0 would not hide it, and left_out(row) is called.
template <class H, class F>
RoundingMatrix pack_finite(const H& h, const Array& array, Span span, float* memory,
                           const F& left_out) {
  const RoundingMatrix matrix = h.pack(array, span, memory);
  if (!H::kHidesNan || h.is_finite(array, span)) return matrix;
  for (Index r = 0; r < span.count; ++r) {
    if (!h.is_finite(array, {span.first + r, 1})) matrix.clear_row(r), left_out(span.first + r);
  }
  return matrix;
}

// out += weights @ value, with no packing, over those of the keys that the query sees.
template <class H>
void add_values(const H& h, Index query, const float* weights, Span keys, float* out) {
  const AnyRows rows = h.read(h.operands[2]).from(keys.first);
  rows.data.visit([&](const auto* row) JN_LAMBDA {
    for (Index k = 0; k < keys.count; ++k, row += rows.stride) {
      if (weights[k] == 0 && h.hides(query, keys.first + k)) continue;
      const Vec weight = h.operand_of(splat(weights[k]));
      for_vectors(h.size, [&](auto at)
                              JN_LAMBDA { at.set(out, at(out) + weight * h.operand_of(at(row))); });
    }
  });
}

// One step of the online softmax, for a block of queries and a tile of keys. The constructor turns
// their products into exponentials, and updates `tops` and `totals`. Each pass covers all the
// queries before the next begins, so that short lines do not wait on their own sums.
struct SoftmaxStep {
  template <class H>
  SoftmaxStep(const H& h, Span queries, Span keys, RowsOf<float> lines, float* tops,
              float* totals) {
    float peaks[Head::kBlock], sums[Head::kBlock];
    for (Index i = 0; i < queries.count; ++i) {
      float* const line = lines[i];
      Vec peak = splat(tops[i]);
      h.along(queries.first + i, keys, line, [&](Index k, Vec logits, Ints) JN_LAMBDA {
        store(line + k, logits);
        peak = larger(logits, peak);
      });
      peaks[i] = combine_lanes<QuickMax>(peak);
    }
    for (Index i = 0; i < queries.count; ++i) {
      float* const line = lines[i];
      const float top = peaks[i];
      const auto factors = h.dropout(queries.first + i, keys);
      Vec sum{};
      for (Index k = 0; k < keys.count; k += kLanes) {
        const Vec e = exp_bounded(load(line + k) - top);
        store(line + k, e * factors(k));
        sum += e;
      }
      sums[i] = combine_lanes<Sum>(sum);
    }
    for_vectors(queries.count, [&](auto at) JN_LAMBDA {
      const Vec before = at(totals) * exp_bounded(at(tops) - at(peaks)), total = before + at(sums);
      const Vec share = total == 0.0f ? Vec{} : 1.0f / total;
      at.set(tops, at(peaks)), at.set(totals, total);
      store(new_share + at.offset, share), store(old_share + at.offset, before * share);
    });
  }

  // A query's output becomes old_share * itself + new_share * (the exponentials @ the values).
  float old_share[Head::kBlock], new_share[Head::kBlock];
};

// `results` are the output (like the query), and `top` and `total`, each (rows, heads, time).
template <class H>
void attend(const Call& call, const H& first, Index most_keys, const Array* results) {
  struct Buffers {
    Buffers(const Head& h, Arena& arena)
        : keys(arena.matrix(h.size, h.tile)),
          values(arena.matrix(h.tile, h.size)),
          weights(arena.rows(h.block, h.tile)),
          sums(arena.rows(h.block, h.size)) {}
    float *keys, *values;
    RowsOf<float> weights, sums;
  };
  for_heads<Buffers>(call, first, false, most_keys, [&](const H& h, const Buffers& b) {
    const AnyRows query = h.read(h.operands[0]);
    const RowsOf<float> output = h.of(results[0]);
    float* const tops = fill(h.line_of(results[1]), h.time, h.quiet ? 0.0f : -__FLT_MAX__);
    float* const totals = fill(h.line_of(results[2]), h.time, h.quiet);
    h.clear(results[0]);

    const bool packs = h.packs_keys();
    RoundingMatrix keys_transposed, values;
    Index left_out[Head::kTile], left_out_count = 0;  // the keys whose values are not in `values`
    const auto pack = [&](Span keys) {
      if (!packs) return;
      keys_transposed = h.pack_transposed(h.operands[1], keys, b.keys);
      left_out_count = 0;
      values = pack_finite(h, h.operands[2], keys, b.values,
                           [&](Index key) { left_out[left_out_count++] = key; });
    };
    h.for_tiles(pack, [&](Span queries, Span keys) {
      const Index q = queries.first, columns = round_up(keys.count, kLanes);
      if (packs) keys_transposed.multiply(query.from(q), queries.count, b.weights, 0, columns);
      for (Index i = 0; !packs && i < queries.count; ++i) {
        h.dot_keys(q + i, keys, b.weights[i]);
      }
      const SoftmaxStep step(h, queries, keys, b.weights, tops + q, totals + q);
      if (packs) {
        values.first_rows(keys.count)
            .multiply(b.weights, queries.count, b.sums, 0, values.whole_width());
      }
      for (Index i = 0; i < queries.count; ++i) {
        float *out = output[q + i], *sums = b.sums[i];
        if (!packs) add_values(h, q + i, b.weights[i], keys, fill(sums, h.size, 0));
        for (Index j = 0; j < left_out_count && left_out[j] < keys.first + keys.count; ++j) {
          add_values(h, q + i, b.weights[i] + left_out[j] - keys.first, {left_out[j], 1}, sums);
        }
        const float old_share = step.old_share[i], new_share = step.new_share[i];
        for_vectors(h.size, [&](auto at) JN_LAMBDA {
          at.set(out, at(out) * old_share + at(sums) * new_share);
        });
      }
    });
    for (Index q = 0; !H::kHidesNan && q < h.time; ++q) {
      if (totals[q] == 0) fill(output[q], h.size, kNan);  // every logit is -inf
    }
  });
}

// (the operands of `H`) -> the results of `attend`
template <class H>
void attention(const Call& call, bool rounds) {
  const H first(call, call.operands, rounds);
  attend(call, first, first.length, call.results);
}

// (the operands of `H`, the output's gradient, the three results of `attention`) -> the gradients
// of the query, the key and the value, and then those of `add_bias_gradients`
template <class H>
void attention_backward(const Call& call, bool rounds) {
  struct Buffers {
    Buffers(const Head& h, Arena& arena)
        : keys_transposed(arena.matrix(h.size, h.tile)),
          values_transposed(arena.matrix(h.size, h.tile)),
          keys(arena.matrix(h.tile, h.size)),
          block(arena.matrix(h.block, h.size)),
          weights(arena.rows(h.block, h.tile)),
          d_logits(arena.rows(h.block, h.tile)) {}
    float *keys_transposed, *values_transposed, *keys, *block;
    RowsOf<float> weights, d_logits;
  };
  const H first(call, call.operands, rounds);
  const Array* const saved = call.operands + H::kOperands;
  for_heads<Buffers>(call, first, true, first.length, [&](const H& h, const Buffers& b) {
    const AnyRows query = h.read(h.operands[0]);
    const AnyRows g = h.read(saved[0]), output = h.read(saved[1]);
    const float *tops = h.line_of(saved[2]), *totals = h.line_of(saved[3]);
    for (int i = 0; i < (h.begins_group() ? 3 : 1); ++i) h.clear(call.results[i]);
    const Array* const of_biases = call.results + 3;
    const bool learns_bias = of_biases[0].elements || of_biases[1].elements;
    h.clear_bias_gradients(of_biases);

    // A query or a key that is not finite reaches the gradients through the logits that it is in.
    const auto ignore = [](Index) {};
    const bool packs = h.packs_keys();
    RoundingMatrix keys_transposed, values_transposed, keys_packed;
    const auto pack = [&](Span keys) {
      if (packs) keys_transposed = h.pack_transposed(h.operands[1], keys, b.keys_transposed);
      values_transposed = h.pack_transposed(h.operands[2], keys, b.values_transposed);
      keys_packed = pack_finite(h, h.operands[1], keys, b.keys, ignore);
    };
    h.for_tiles(pack, [&](Span queries, Span keys) {
      const Index columns = round_up(keys.count, kLanes);
      if (packs)
        keys_transposed.multiply(query.from(queries.first), queries.count, b.weights, 0, columns);
      values_transposed.multiply(g.from(queries.first), queries.count, b.d_logits, 0, columns);
      for (Index i = 0, q = queries.first; i < queries.count; ++i, ++q) {
        // Softmax's backward pass needs sum(weights * their gradients), which is g . output.
        Vec products{};
        g[q].visit([&](const auto* own) JN_LAMBDA {
          const auto* const y = static_cast<decltype(own)>(output[q].data);
          for_vectors(h.size,
                      [&](auto at) JN_LAMBDA { products += h.operand_of(at(own)) * at(y); });
        });
        const float dot = combine_lanes<Sum>(products), scale = h.scale, top = tops[q];
        const float share = H::kHidesNan && totals[q] == 0 ? 0.0f : 1.0f / totals[q];
        float *weights = b.weights[i], *d_logits = b.d_logits[i], slopes[Head::kTile];
        if (!packs) h.dot_keys(q, keys, weights);
        const auto factors = h.dropout(q, keys);
        h.along(q, keys, weights, [&](Index k, Vec logits, Ints sees) JN_LAMBDA {
          const Vec weight = exp_bounded(logits - top) * share, kept = factors(k);
          store(weights + k, H::kHidesNan ? (sees ? weight * kept : Vec{}) : weight * kept);
          const Vec slope = sees ? (load(d_logits + k) * kept - dot) * weight : Vec{};
          store(d_logits + k, slope * scale);
          if (learns_bias) store(slopes + k, slope);
        });
        if (learns_bias) h.add_bias_gradients(of_biases, q, keys, slopes);
      }
      keys_packed.first_rows(keys.count)
          .multiply(b.d_logits, queries.count, h.of(call.results[0]).from(queries.first), 0, h.size,
                    true);
      const auto add_transposed = [&](const Array& result, AnyRows left,
                                      const RoundingMatrix& right) {
        right.multiply_transposed(left, keys.count, h.of(result).from(keys.first), 0, h.size, true);
      };
      add_transposed(call.results[1], b.d_logits,
                     pack_finite(h, h.operands[0], queries, b.block, ignore));
      add_transposed(call.results[2], b.weights, h.pack(saved[0], queries, b.block));
    });
  });
}

}  // namespace
}  // namespace jaxnets
