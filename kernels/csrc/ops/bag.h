// A training step of the bag classifier; `ops/bag.py` defines it and names the operands.
//
// The threads first divide the bags among them, for their logits, losses and gradients, and then
// the table's rows, for their updates. So each row that the batch uses is read twice and written
// once, and no other row is touched. Those rows are scattered, so they are prefetched.
#pragma once

#include "../spans.h"
#include "../threads.h"

namespace jaxnets {
namespace {

constexpr Index kRowsAhead = 16;
constexpr Index kProductsPerId = 32;  // what waiting for a row costs, in multiply-adds

// The arrays of one batch and its model. Operands with leading axes hold several such problems.
struct Bags {
  Bags(const Call& call, Index problem) {
    const auto last = [&](int operand, int back) {
      return call.operands[operand].dims[call.operands[operand].rank - back];
    };
    const auto own = [&](const Array& array) {
      return floats(array) + problem * array.size(array.rank - 2, array.rank);
    };
    const auto numbers = [&](const Array& a) { return reinterpret_cast<uint32_t*>(own(a)); };
    rows = last(0, 2), columns = last(0, 1), chunks = last(6, 2), width = last(6, 1);
    count = last(8, 2), most = last(8, 1);
    const Array *in = call.operands, *out = call.results;
    table = own(out[0]), accumulators = own(out[1]), bias = own(out[2]);
    bias_accumulator = own(out[3]), clock = numbers(out[4]), scores = own(out[5]);
    idf = own(in[5]), ids = numbers(in[6]), owners = numbers(in[7]), labels = numbers(in[8]);
    weights = own(in[9]), class_weights = in[10].data ? own(in[10]) : nullptr;
  }

  bool counts(Index bag) const { return bag < count && weights[bag] != 0; }

  Index rows, columns, chunks, width, count, most;
  float *table, *accumulators, *bias, *bias_accumulator, *scores;
  uint32_t* clock;
  const float *idf, *weights, *class_weights;
  const uint32_t *ids, *owners, *labels;  // unsigned, so that -1 is out of range
};

// A row of up to four columns, in a 128-bit vector: a wider masked vector would be slower.
using Four = float __attribute__((vector_size(16)));

template <int kColumns>
JN_INLINE Four load_few(const float* p) {
  if constexpr (kColumns == 4) return read<Four>(p);
  return Four{p[0], p[1], kColumns > 2 ? p[2] : 0, 0};
}

// Adds up scaled rows. With kColumns from 2 to 4 the sum is in a register; with 0, in `buffer`.
template <int kColumns>
struct RowSum {
  JN_INLINE RowSum(float* buffer, Index columns) : buffer(buffer), columns(columns) {
    if (!kColumns) for_vectors(columns, [=](auto at) JN_LAMBDA { at.set(buffer, Vec{}); });
  }
  JN_INLINE void add(const float* row, float scale) {
    if constexpr (kColumns) {
      few += load_few<kColumns>(row) * scale;
    } else {
      float* const sum = buffer;  // padded, since whole vectors are quicker to store
      for_vectors(columns, [=](auto at) JN_LAMBDA {
        store(sum + at.offset, load(sum + at.offset) + at(row) * scale);
      });
    }
  }
  JN_INLINE float square() const {
    if constexpr (kColumns) {
      const Four squares = few * few;
      return (squares[0] + squares[1]) + (squares[2] + squares[3]);
    }
    Vec squares{};
    for_vectors(columns, [&](auto at) JN_LAMBDA { squares += at(buffer) * at(buffer); });
    return combine_lanes<Sum>(squares);
  }
  JN_INLINE void add_to(float* row, float scale) const {
    if constexpr (kColumns) {
      const Four sum = load_few<kColumns>(row) + few * scale;
      std::memcpy(row, &sum, 4 * kColumns);
    } else {
      for_vectors(columns, [&](auto at) JN_LAMBDA { at.set(row, at(row) + at(buffer) * scale); });
    }
  }

  float* const buffer;
  const Index columns;
  Four few{};
};

// Prefetches the start of a row. The hardware prefetcher follows the rest of a long one.
JN_INLINE void prefetch_row(const float* row, Index columns) {
  __builtin_prefetch(row);
  if (columns > 4) __builtin_prefetch(row + lesser<Index>(columns - 1, 16));
}

// For each bag in [first, end), adds its idf-weighted rows to `sums` and idf squared to `squares`.
template <int kColumns>
void add_up(const Bags& b, Index first, Index end, float* sums, float* squares, float* buffer) {
  const Index last_id = b.chunks * b.width - 1, stride = padded(b.columns);
  for (Index chunk = 0; chunk < b.chunks; ++chunk) {
    const Index bag = b.owners[chunk];
    if (bag < first || bag >= end || !b.counts(bag)) continue;
    RowSum<kColumns> sum(buffer, b.columns);
    float square = 0;
    for (Index i = chunk * b.width; i < (chunk + 1) * b.width; ++i) {
      const Index row = b.ids[i], later = b.ids[lesser(i + 2 * kRowsAhead, last_id)];
      const Index ahead = lesser(later, b.rows - 1);
      prefetch_row(b.table + ahead * b.columns, b.columns);
      __builtin_prefetch(b.idf + ahead);
      if (row >= b.rows) continue;
      sum.add(b.table + row * b.columns, b.idf[row]);
      square += b.idf[row] * b.idf[row];
    }
    sum.add_to(sums + bag * stride, 1);
    squares[bag] += square;
  }
}

struct MarginLoss {
  explicit MarginLoss(const Call& call)
      : above(call.number("above")),
        below(call.number("below")),
        hinges(call.number("hinges")),
        exclusive(call.number("exclusive")),
        regression(call.number("regression")) {}

  // Returns a bag's loss, and writes its gradient for the logits. Both arrays hold whole vectors.
  float operator()(const Bags& b, Index bag, float* logits, float* gradient) const {
    if (regression) return squared_error(b, bag, logits, gradient);
    const Index whole = ceil_div<Index>(b.columns, kLanes) * kLanes;
    for (Index c = b.columns; c < whole; ++c) logits[c] = -kInf;
    const uint32_t *const labels = b.labels + bag * b.most, *const end = labels + b.most;
    float loss = 0, own = 0, shift = 0;
    for (const uint32_t* label = labels; label < end; ++label) own += *label < b.columns;
    if (exclusive) {
      Vec top = splat(-kInf), total{};
      for (Index c = 0; c < whole; c += kLanes) top = larger(top, load(logits + c));
      shift = combine_lanes<QuickMax>(top);
      for (Index c = 0; c < whole; c += kLanes) total += exp_bounded(load(logits + c) - shift);
      shift += log(splat(combine_lanes<Sum>(total)))[0];
    }
    for (Index c = 0; c < whole; c += kLanes) {
      store(gradient + c, exclusive ? own * exp_bounded(load(logits + c) - shift) : Vec{});
    }
    for (const uint32_t* label = labels; label < end; ++label) {
      if (*label >= b.columns) continue;
      const float z = logits[*label],
                  weight = hinges * (b.class_weights ? b.class_weights[*label] : 1);
      const float shortfall = greater(0.0f, above - z);
      loss += weight * shortfall * shortfall + (exclusive ? shift - z : 0);
      gradient[*label] -= 2 * weight * shortfall + exclusive;
      logits[*label] = -kInf;  // which leaves it out of the other classes' hinges
    }
    Vec squares{};
    for (Index c = 0; c < whole; c += kLanes) {
      const Vec excess = larger(Vec{}, load(logits + c) - below);
      squares += excess * excess;
      store(gradient + c, load(gradient + c) + 2 * hinges * excess);
    }
    return loss + hinges * combine_lanes<Sum>(squares);
  }

  static float squared_error(const Bags& b, Index bag, const float* logits, float* gradient) {
    const float* const targets = reinterpret_cast<const float*>(b.labels) + bag * b.most;
    float loss = 0;
    for (Index c = 0; c < b.columns; ++c) {
      gradient[c] = logits[c] - targets[lesser(c, b.most - 1)];
      loss += gradient[c] * gradient[c] / 2;
    }
    return loss;
  }

  const float above, below, hinges;
  const bool exclusive, regression;
};

// The occurrences of the table rows that belong to one of `pieces`, grouped by row without sorting
// or branches. Each occurrence writes its index to `claims[row]`; the last to write leads that row.
struct Occurrences {
  static constexpr Index kWordsPerId = 8;

  // `claims` has a number for each row of the table, and need not be cleared.
  Occurrences(const Bags& b, Index piece, Index pieces, uint32_t* claims, float* buffer) {
    const Index most = b.chunks * b.width + 1;
    rows = reinterpret_cast<uint32_t*>(buffer), bags = rows + most, leader = bags + most;
    leaders = leader + most, spare = buffer + 4 * most;
    Index n = 0;
    for (Index chunk = 0; chunk < b.chunks; ++chunk) {
      const uint32_t bag = b.owners[chunk], *ids = b.ids + chunk * b.width;
      if (!b.counts(bag)) continue;
      for (const uint32_t* id = ids; id < ids + b.width; ++id) {
        rows[n] = *id, bags[n] = bag;
        // Rows that share a cache line share a piece.
        n += (*id < b.rows) & (Index((*id >> 6) * 0x9e3779b1u) * pieces >> 32 == piece);
      }
    }
    for (Index i = 0; i < n; ++i) claims[rows[i]] = i;
    Index found = 0;
    for (Index i = 0; i < n; ++i) {
      leader[i] = claims[rows[i]], leaders[found] = i;
      found += leader[i] == i;
    }
    count = n, distinct = found;
  }

  Index count, distinct;
  uint32_t *rows, *bags, *leader;  // of each occurrence
  uint32_t* leaders;               // one for each distinct row
  float* spare;                    // four numbers for each occurrence
};

template <int kColumns>
JN_INLINE void adagrad(const RowSum<kColumns>& gradient, float scale, float rate, float* row,
                       float* sum) {
  *sum += gradient.square() * scale * scale;
  gradient.add_to(row, -rate * scale / __builtin_sqrtf(*sum));
}

// A row's gradient is the sum of its bags' gradients, times its idf. Narrow gradients are all added
// up first. Wide ones would not fit the cache, so each is added up just before its update, along a
// linked list of the row's occurrences.
template <int kColumns>
void update_rows(const Bags& b, const Occurrences& o, const float* gradients, float rate,
                 float* buffer) {
  const Index stride = padded(b.columns);
  auto* const earlier = reinterpret_cast<int32_t*>(o.spare);
  std::memset(o.spare, kColumns ? 0 : -1, o.count * (kColumns ? 16 : 4));
  for (Index i = 0; i < o.count; ++i) {
    if constexpr (kColumns) {
      float* const own = o.spare + 4 * Index{o.leader[i]};
      const Four sum = read<Four>(own) + load_few<kColumns>(gradients + o.bags[i] * stride);
      std::memcpy(own, &sum, sizeof sum);
    } else if (o.leader[i] != i) {
      earlier[i] = earlier[o.leader[i]], earlier[o.leader[i]] = i;
    }
  }
  for (Index n = 0; n < o.distinct; ++n) {
    const Index leader = o.leaders[n], row = o.rows[leader];
    const Index ahead = o.rows[o.leaders[lesser(n + kRowsAhead, o.distinct - 1)]];
    prefetch_row(b.table + ahead * b.columns, b.columns);
    __builtin_prefetch(b.accumulators + ahead), __builtin_prefetch(b.idf + ahead);
    RowSum<kColumns> gradient(buffer, b.columns);
    if constexpr (kColumns) {
      gradient.add(o.spare + 4 * leader, 1);
    } else {
      for (Index i = leader; i >= 0; i = earlier[i])
        gradient.add(gradients + o.bags[i] * stride, 1);
    }
    adagrad(gradient, b.idf[row], rate, b.table + row * b.columns, b.accumulators + row);
  }
}

// One thread adds up each gradient, in one order, so the number of threads changes nothing.
template <int kColumns>
void take_step(const Call& call, const Bags& b) {
  const Index stride = padded(b.columns), ids = b.chunks * b.width;
  const Index workers = count_workers(call, b.count, ids * (b.columns + kProductsPerId));
  const Index share = stride + padded(Occurrences::kWordsPerId * (ids + 1));
  float* const buffers = call.scratch(workers * share);
  auto* const claims = reinterpret_cast<uint32_t*>(call.scratch(b.rows));
  float* const gradients = call.scratch(b.count * (stride + 2));  // at first, the sums of rows
  float *const scales = gradients + b.count * stride, *const losses = scales + b.count;

  const MarginLoss margin_loss(call);
  const Index pieces = workers > 1 ? 4 * workers : 1;
  run_pieces(call, workers, pieces, [&](Index worker, Index piece) {
    const Index first = b.count * piece / pieces, end = b.count * (piece + 1) / pieces;
    float* const buffer = buffers + worker * share;
    std::memset(gradients + first * stride, 0, 4 * (end - first) * stride);
    std::memset(scales + first, 0, 4 * (end - first));
    add_up<kColumns>(b, first, end, gradients, scales, buffer);
    for (Index bag = first; bag < end; ++bag) {
      const float scale = scales[bag] = scales[bag] > 0 ? 1 / __builtin_sqrtf(scales[bag]) : 1;
      float* const own = gradients + bag * stride;
      for_vectors(b.columns,
                  [&](auto at) JN_LAMBDA { at.set(buffer, at(own) * scale + at(b.bias)); });
      losses[bag] = b.counts(bag) ? margin_loss(b, bag, buffer, own) : 0;
    }
  });

  double loss = 0, total = 0, counted = 0;
  for (Index bag = 0; bag < b.count; ++bag) {
    loss += losses[bag] * b.weights[bag], total += b.weights[bag], counted += b.counts(bag);
  }
  const float mean = counted > 0 ? 1 / counted : 1;
  const float rate = call.number("peak") * greater(1 - (*b.clock)++ / call.number("steps"), 0.0);
  b.scores[0] = total > 0 ? loss / total : 0, b.scores[1] = total, b.scores[2] = counted;
  RowSum<kColumns> of_bias(buffers, b.columns);
  for (Index bag = 0; bag < b.count; ++bag) {
    float* const own = gradients + bag * stride;
    of_bias.add(own, b.weights[bag] * mean);
    const float scale = scales[bag] * b.weights[bag] * mean;
    for_vectors(b.columns, [=](auto at) JN_LAMBDA { at.set(own, at(own) * scale); });
  }
  adagrad(of_bias, 1, rate, b.bias, b.bias_accumulator);

  run_pieces(call, workers, workers, [&](Index worker, Index piece) {
    float* const buffer = buffers + worker * share;
    const Occurrences own(b, piece, workers, claims, buffer + stride);
    update_rows<kColumns>(b, own, gradients, rate, buffer);
  });
}

void bag_step(const Call& call) {
  for (int i = 0; i < 5; ++i) {  // XLA aliases the large results to their operands
    const Array &from = call.operands[i], &to = call.results[i];
    if (from.data != to.data) std::memcpy(to.data, from.data, 4 * to.elements);
  }
  for (Index problem = 0; problem < call.results[4].elements; ++problem) {
    const Bags b(call, problem);
    constexpr void (*kFew[])(const Call&, const Bags&) = {take_step<2>, take_step<3>, take_step<4>};
    (2 <= b.columns && b.columns <= 4 ? kFew[b.columns - 2] : take_step<0>)(call, b);
  }
}

}  // namespace
}  // namespace jaxnets
