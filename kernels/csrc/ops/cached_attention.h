// Causal attention for the next steps of a sequence: rotates their queries and keys, appends the
// keys and values to the cache in place, and attends to the cache.
//
// A prompt then goes through `attend`. Decoding is limited by reading the cache, so it has a path
// of its own, which reads each visible key and value once, in memory order, for all the heads.
// A query's keys are cut into parts for the threads. The cuts depend only on the number of its
// keys, so the result does not depend on the other rows or on the number of threads.
//
// If the products round, the keys and values are rounded as they enter the cache.
#pragma once

#include <type_traits>

#include "attention.h"
#include "rotary.h"

namespace jaxnets {
namespace {

// Attention for fewer than four steps in each row. It is causal, with each row's first query at
// `starts`, unless that is null.
class Decoding {
 public:
  Decoding(const Call& call, const RuledHead& head, const int32_t* starts)
      : call_(call), h_(head), starts_(starts), behind_(call.number("behind")) {}

  void run(float* output) const {
    const Index queries = h_.rows * h_.time, features = h_.heads * h_.size;
    Index parts = 1, longest = 0, keys = 0;
    for (Index q = 0; q < queries; ++q) {
      const Index count = visible(q).size();
      parts = greater(parts, parts_of(count)), keys += count;
      longest = greater(longest, ceil_div(count, parts_of(count)));
    }
    // Fetching a key takes as long as multiplying it by eight queries.
    const Index workers =
        count_workers(call_, queries * parts, 2 * keys * (features + 8 * width()));
    const Index each = (h_.heads + 2) * padded(longest),
                part_floats = padded(features + 2 * h_.heads);
    float* const memory = call_.scratch(workers * each + queries * parts * part_floats);
    const RowsOf<float> partial{memory + workers * each, part_floats};
    run_pieces(call_, workers, queries * parts, [&](Index worker, Index piece) {
      const Index q = piece / parts, part = piece % parts, count = parts_of(visible(q).size());
      if (part >= count) return;
      float* const own = memory + worker * each;
      attend_to(q, visible(q).part(part, count), reinterpret_cast<Index*>(own),
                {own + 2 * padded(longest), padded(longest)}, partial[piece]);
    });
    for (Index q = 0; q < queries; ++q) {
      merge(partial.from(q * parts), parts_of(visible(q).size()), output + q * features);
    }
  }

 private:
  static constexpr Index kMostParts = 16;
  static constexpr Index kRun = 16;  // keys whose values stay in L1 while all the heads read them

  // One part, or an even number of about 64 keys each.
  static Index parts_of(Index keys) { return clamp((keys + 32) / 128 * 2, 1, kMostParts); }

  Index width() const { return h_.operands[1].dims[2]; }

  // The steps of the cache that a query may see. Both are numbered through all the rows.
  Range visible(Index query) const {
    const Index row = query / h_.time;
    if (!starts_) return {row * h_.length, (row + 1) * h_.length};
    const Index own = starts_[row] + query % h_.time;
    return {row * h_.length + greater<Index>(0, own - behind_), row * h_.length + own + 1};
  }

  // Calls f(count, first head, column of their key) for up to three heads that share a key, which
  // is as many as the registers have sums for. `count` is an `integral_constant`.
  template <class F>
  JN_INLINE void for_heads(const F& f) const {
    for (Index head = 0, column = 0; head < h_.heads; column += h_.size) {
      const Index end = head + h_.group;
      for (; end - head > 4 || end - head == 3; head += 3) {
        f(std::integral_constant<int, 3>(), head, column);
      }
      for (; end - head > 1; head += 2) f(std::integral_constant<int, 2>(), head, column);
      if (head < end) f(std::integral_constant<int, 1>(), head++, column);
    }
  }

  // Writes each head's sum of weighted values to `out`, then their tops, and then their totals.
  void attend_to(Index query, Range keys, Index* places, RowsOf<float> weights, float* out) const {
    const Index size = h_.size, features = h_.heads * size;
    const float* const own = floats(h_.operands[0]) + query * features;
    const float *key = floats(h_.operands[1]), *value = floats(h_.operands[2]);
    const bool* const kept = static_cast<const bool*>(h_.operands[5].data);
    const Index shared = h_.operands[5].dims[0] > 1 ? 0 : query / h_.time * h_.length;
    Index count = 0;
    for (Index k = keys.begin; k < keys.end; ++k) {
      if (kept[k - shared]) places[count++] = k * width();
    }
    for (Index k = 0; k < count; k += 4) {
      const Index next = k + kRun;  // the first values follow the last keys
      const float* ahead =
          next < count ? key + places[next] : value + places[(next - count) % count];
      for_heads([&](auto heads, Index head, Index column) JN_LAMBDA {
        const float* four[4];
        repeat<4>([&](int i)
                      JN_LAMBDA { four[i] = key + places[lesser(k + i, count - 1)] + column; });
        multiply_keys<heads>(own + head * size, four, size, ahead + 4 * column,
                             {weights[head] + k, weights.stride});
      });
    }
    for (Index head = 0; head < h_.heads; ++head) {
      float* const line = weights[head];
      const float scale = add_distance_bias(query, head, places, count, line);
      Vec peak = splat(-__FLT_MAX__), total{};
      for_vectors(count, [&](auto at) JN_LAMBDA {
        const Vec logits = lane_numbers() < at.count ? at(line) * scale : splat(-kInf);
        store(line + at.offset, logits);
        peak = larger(logits, peak);
      });
      const float top = combine_lanes<QuickMax>(peak);
      for (Index k = 0; k < count; k += kLanes) {
        const Vec e = exp_bounded(load(line + k) - top);
        store(line + k, h_.operand_of(e));
        total += e;
      }
      out[features + head] = top, out[features + h_.heads + head] = combine_lanes<Sum>(total);
    }
    fill(out, features, 0);
    for (Index k = 0; k < count; k += kRun) {
      const Index run = lesser(kRun, count - k);
      const float* const ahead = value + places[lesser(k + kRun, count - 1)];
      for_heads([&](auto heads, Index head, Index column) JN_LAMBDA {
        add_rows<heads, heads == 1 ? 8 : 4>({weights[head] + k, weights.stride}, value + column,
                                            places + k, run, ahead + column * run,
                                            {out + head * size, size}, size);
      });
    }
  }

  // If there is a distance bias, turns a head's products into logits. Returns the factor that is
  // still to be applied to them.
  float add_distance_bias(Index query, Index head, const Index* places, Index count,
                          float* line) const {
    const Array& bias = h_.operands[RuledHead::kDistanceBias];
    if (!bias.elements) return h_.scale;
    const Index row = query / h_.time % bias.dims[0], last = bias.dims[2] - 1;
    const float* table = floats(bias) + (row * bias.dims[1] + head % bias.dims[1]) * bias.dims[2];
    const Index first = visible(query).end - 1 - last / 2;  // the step that reads entry 0
    for (Index k = 0; k < count; ++k) {
      line[k] = line[k] * h_.scale + table[clamp(places[k] / width() - first, 0, last)];
    }
    return 1;
  }

  // out[h][i] = queries[h] . keys[i], for four keys. It prefetches as many floats from `ahead`.
  template <int kHeads>
  static JN_INLINE void multiply_keys(const float* queries, const float* const* keys, Index size,
                                      const float* ahead, RowsOf<float> out) {
    Vec sums[kHeads][4] = {};
    for_vectors(size, [&](auto at) JN_LAMBDA {
      repeat<kLanes / 4>([&](int i)
                             JN_LAMBDA { __builtin_prefetch(ahead + 4 * at.offset + 16 * i); });
      Vec own[kHeads];
      repeat<kHeads>([&](int h) JN_LAMBDA { own[h] = at(queries + h * size); });
      repeat<4>([&](int i) JN_LAMBDA {
        const Vec key = at(keys[i]);
        repeat<kHeads>([&](int h) JN_LAMBDA { multiply_add(sums[h][i], own[h], key); });
      });
    });
    repeat<kHeads>([&](int h) JN_LAMBDA {
      const Vec four = combine_lanes_of_four<Sum>(sums[h]);
      std::memcpy(out[h], &four, 4 * sizeof(float));
    });
  }

  // out[h] += weights[h] @ the rows at `places`, `kVectors` of the columns at a time. It prefetches
  // the rows that are `ahead` floats further on.
  template <int kHeads, int kVectors>
  static JN_INLINE void add_rows(RowsOf<float> weights, const float* rows, const Index* places,
                                 Index count, const float* ahead, RowsOf<float> out, Index size) {
    const auto add = [&](auto at) JN_LAMBDA {
      Vec sums[kVectors][kHeads];
      const auto for_sums = [&](const auto& f) JN_LAMBDA {
        repeat<kVectors * kHeads>([&](int i) JN_LAMBDA {
          f(sums[i / kHeads][i % kHeads], out[i % kHeads] + i / kHeads * kLanes);
        });
      };
      for_sums([&](Vec& sum, float* y) JN_LAMBDA { sum = at(y); });
      for (Index k = 0; k < count; ++k, ahead += kVectors * kLanes) {
        const float* const row = opaque(rows + places[k]);
        Vec own[kHeads];
        repeat<kHeads>([&](int h) JN_LAMBDA { own[h] = splat(weights[h][k]); });
        repeat<kVectors>([&](int i) JN_LAMBDA {
          if (i * kLanes % 16 == 0) __builtin_prefetch(ahead + i * kLanes);
          const Vec value = at(row + i * kLanes);
          repeat<kHeads>([&](int h) JN_LAMBDA { multiply_add(sums[i][h], own[h], value); });
        });
      }
      for_sums([&](Vec& sum, float* y) JN_LAMBDA { at.set(y, sum); });
    };
    if constexpr (kVectors == 1) {
      for_vectors(size, add);
    } else {
      constexpr Index kWidth = kVectors * kLanes;
      for (; size >= kWidth; size -= kWidth, rows += kWidth, out.data += kWidth) {
        add(Place<false>{0, kLanes});
      }
      if (size) add_rows<kHeads, kVectors / 2>(weights, rows, places, count, ahead, out, size);
    }
  }

  // Joins the parts that `attend_to` wrote.
  void merge(RowsOf<float> parts, Index count, float* output) const {
    const Index size = h_.size, tops = h_.heads * size, totals = tops + h_.heads;
    for_vectors(h_.heads, [&](auto at) JN_LAMBDA {
      Vec top = splat(h_.quiet ? 0.0f : -__FLT_MAX__);
      for (Index p = 0; p < count; ++p) top = larger(at(parts[p] + tops), top);
      const auto gain = [&](Index p) JN_LAMBDA { return exp_bounded(at(parts[p] + tops) - top); };
      Vec total = h_.quiet ? exp_bounded(-top) : Vec{};
      for (Index p = 0; p < count; ++p) total += gain(p) * at(parts[p] + totals);
      const Vec share = total == 0.0f ? Vec{} : 1.0f / total;
      for (Index p = 0; p < count; ++p) at.set(parts[p] + totals, gain(p) * share);
    });
    for (Index head = 0; head < h_.heads; ++head) {
      for_vectors(size, [&](auto at) JN_LAMBDA {
        Vec sum{};
        for (Index p = 0; p < count; ++p)
          sum += parts[p][totals + head] * at(parts[p] + head * size);
        at.set(output + head * size, sum);
      });
    }
  }

  const Call& call_;
  const RuledHead& h_;
  const int32_t* const starts_;
  const Index behind_;
};

// Is `attention<RuledHead>`, except that a few queries that see all the kept keys are decoded, as
// in cross attention. That gives no `top` and `total`, so the attribute "saves" rules it out.
void ruled_attention(const Call& call, bool rounds) {
  const RuledHead head(call, call.operands, rounds);
  if (head.packs_keys() || rounds || call.number("saves") || !head.has_only_kept_keys()) {
    return attend(call, head, head.length, call.results);
  }
  Decoding(call, head, nullptr).run(floats(call.results[0]));
}

// The operands are:
//
//   query               (rows, time, features)
//   key, value          (rows, time, width)
//   keys, values        (..., length, width), where the leading axes are the rows
//   kept                bool (..., length)
//   count               int32 (...)
//   mask                bool (rows, 1, time); may be empty
//   positions, rates    as for `Rotation`. Empty positions follow on from `count`
//   distance bias       as for `RuledHead`
//
// The results are the output, and `keys`, `values`, `kept` and `count`, updated in place. A row
// whose steps do not fit overwrites its last ones, and its queries are NaN.
void cached_attention(const Call& call, bool rounds) {
  const Array *in = call.operands, *out = call.results;
  const Index rows = in[0].dims[0], time = in[0].dims[1], features = in[0].dims[2];
  const Index length = in[5].elements / rows, width = in[1].dims[2];
  const bool* const mask = in[7].elements ? static_cast<const bool*>(in[7].data) : nullptr;
  int32_t* const counts = static_cast<int32_t*>(out[4].data);
  float* const query = call.scratch(in[0].elements + rows);
  int32_t* const starts = reinterpret_cast<int32_t*>(query + in[0].elements);
  Index most_keys = 0;
  for (Index row = 0; row < rows; ++row) {
    starts[row] = clamp(counts[row], 0, length - time);
    most_keys = greater(most_keys, starts[row] + time);
  }

  const Rotation rotation(call, in[8], in[9]);
  for_steps(call, rotation, rows * time, features + 2 * width, [&](Index step, float* table) {
    const Index row = step / time, t = step % time, place = row * length + starts[row] + t;
    rotation.tabulate(in[8].elements ? rotation.position(step) : counts[row] + t, table);
    float *const own = query + step * features, *const key = floats(out[1]) + place * width,
                 *const value = floats(out[2]) + place * width;
    rotation.apply(table, floats(in[0]) + step * features, own, features);
    rotation.apply(table, floats(in[1]) + step * width, key, width);
    copy(floats(in[2]) + step * width, value, width);
    if (rounds) {
      round_along<false>(own, features, own);
      for (float* const cached : {key, value}) round_along<false>(cached, width, cached);
    }
    static_cast<bool*>(out[3].data)[place] = !mask || mask[step];
    if (starts[row] != counts[row]) fill(own, features, kNan);
  });
  for (Index row = 0; row < rows; ++row) counts[row] += uint32_t(time);

  const auto in_rows = [](void* data, DType dtype, const Index* dims) {
    return Array{data, dtype, dims, 3, dims[0] * dims[1] * dims[2]};
  };
  const Index cache_dims[] = {rows, length, width}, kept_dims[] = {rows, 1, length};
  const Index start_dims[] = {rows, 1, 1};
  Array operands[RuledHead::kOperands] = {in_rows(query, DType::kFloat32, in[0].dims),
                                          in_rows(out[1].data, DType::kFloat32, cache_dims),
                                          in_rows(out[2].data, DType::kFloat32, cache_dims),
                                          {},
                                          in_rows(starts, DType::kInt32, start_dims),
                                          in_rows(out[3].data, DType::kInt8, kept_dims)};
  operands[RuledHead::kDistanceBias] = in[10];
  const RuledHead head(call, operands, rounds);
  if (!head.packs_keys()) return Decoding(call, head, starts).run(floats(out[0]));
  Array results[3] = {out[0]};
  for (int i = 1; i < 3; ++i) results[i].data = call.scratch(rows * head.heads * time);
  attend(call, head, most_keys, results);
}

}  // namespace
}  // namespace jaxnets
