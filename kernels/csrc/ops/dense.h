// Dense layers that read one input. Each gives activation(x @ weight + bias) + residual; or, with
// the attribute "gated", two give activation(first) * second. With a transposed weight, this is
// also the gradient of a layer's input. Masked rows are neither read nor multiplied: they count as
// zeros.
//
// The layers' columns lie side by side, and a piece of work is a block of rows by a band of them,
// in the tiles of `gemm.h`, `gemm_bfloat16.h` or `gemm_int8.h`. So a block of rows reads each
// weight from memory once, and all that follows the product is done while the piece is in cache. A
// worker packs the bands of a weight that is not packed as it needs them. The pieces are small,
// because XLA may run another op beside this one and a thread may join late.
//
// Every array has a first axis of groups, of which `vmap` makes more than one. An operand with no
// elements is left out.
//
//   x          (groups, rows, inputs); it may be bfloat16 if the products round
//   mask       bool (groups, rows, 1)
//   residual   (groups, rows, outputs)
//
// Then layer i has the attributes "format<i>" and "order<i>", and three operands:
//
//   weight     (groups, inputs, outputs), (groups, outputs, inputs) or (groups, strips, words)
//   bias       (groups, 1, outputs)
//   scale      (groups, 1, outputs), for int8 weights
#pragma once

#include "../activations.h"
#include "../gemm_bfloat16.h"
#include "../packing.h"

namespace jaxnets {
namespace {

// The data of one group of an array, or null if the array is left out.
template <class T>
T* group_of(const Array& array, Index group) {
  return array.elements ? static_cast<T*>(array.data) + group * array.size(1, 3) : nullptr;
}

// Where a worker keeps the band of a weight that is not packed, or a block of rounded rows.
struct Buffer {
  float* storage;
  bool is_filled;
};

// The format of a band that a worker packs for products that round: it is read as it is.
using RoundedBand = std::conditional_t<kPairs, format::Bfloat16, format::Rounded>;

// One layer, in one group.
class Projection {
 public:
  static constexpr Index kBandWidth = 512;  // the most columns that are multiplied at once

  Projection() = default;
  Projection(const Call& call, int i, const Array& result, Index group)
      : width(result.dims[2]),
        y(group_of<float>(result, group)),
        bias_(group_of<float>(call.operands[4 + 3 * i], group)),
        scale_(group_of<float>(call.operands[5 + 3 * i], group)),
        weight_(&call.operands[3 + 3 * i]),
        group_(group),
        depth_(call.operands[0].dims[2]) {
    char format[] = "format0", order[] = "order0";
    format[6] += i, order[5] += i;
    format_ = call.number(format), order_ = Order(int(call.number(order)));
  }

  bool is_packed() const { return order_ == Order::kStrips; }

  const float* bias(Range columns) const {
    alignas(64) static constexpr Row kZeros = {};
    return bias_ ? bias_ + columns.begin : kZeros;
  }

  // Computes out = left @ weight + bias, in these columns. `out` begins at the first of them.
  void multiply(ListedRows<const float> left, Index rows, ListedRows<float> out, Range columns,
                Buffer band) const {
    Row padded_bias;
    format::with_floats(format_, [&](auto as) {
      using Format = decltype(as);
      MatrixOf<Format>(depth_, columns.size(), strips<Format>(columns, band))
          .with_bias(whole_vectors(bias(columns), columns.size(), padded_bias))
          .multiply_block(left, rows, out);
    });
  }

  // The weight is bfloat16, or else float32 that is not packed.
  void multiply(RoundedRows left, Index rows, ListedRows<float> out, Range columns,
                Buffer band) const {
    Row padded_bias;
    const float* const own_bias = whole_vectors(bias(columns), columns.size(), padded_bias);
    if (is_packed()) {
      return Bfloat16Matrix(depth_, columns.size(), strips<format::Bfloat16>(columns, band),
                            own_bias)
          .multiply_block(left, rows, out);
    }
    float* const packed = format_ == format::kFloat32
                              ? strips<RoundedBand, uint32_t>(columns, band)
                              : strips<RoundedBand, uint16_t>(columns, band);
    RoundingMatrix::Words(count_words(depth_), columns.size(), packed)
        .with_bias(own_bias)
        .multiply_block(left.words(), rows, out);
  }

  void multiply(QuantizedRows left, Index rows, ListedRows<float> out, Range columns,
                Buffer band) const {
    Row padded_bias, padded_scale;
    Int8Matrix(depth_, columns.size(), strips<format::Int8>(columns, band),
               whole_vectors(bias(columns), columns.size(), padded_bias),
               whole_vectors(scale_ + columns.begin, columns.size(), padded_scale))
        .multiply_block(left, rows, out);
  }

  Index width;
  float* y;

 private:
  enum class Order { kRows, kColumns, kStrips };  // what is consecutive in the weight's memory
  using Row = float[kBandWidth];

  // Returns `row`, or a copy in `buffer` if it must be padded, and starts to fetch it.
  static const float* whole_vectors(const float* row, Index length, Row& buffer) {
    for (Index j = 0; j < length; j += kStrip) __builtin_prefetch(row + j);
    if (length % kLanes == 0) return row;
    for_vectors(length, [&](auto at) JN_LAMBDA { store(buffer + at.offset, at(row)); });
    return buffer;
  }

  template <class Format, class Element = typename Format::Element>
  float* strips(Range columns, Buffer band) const {
    if (is_packed()) {
      return group_of<float>(*weight_, group_) + Format::words(depth_, columns.begin);
    }
    const Strided<Element> whole{reinterpret_cast<char*>(group_of<Element>(*weight_, group_)),
                                 depth_, width, weight_->dims[2], order_ == Order::kColumns};
    if (!band.is_filled) {
      pack_strips<Format>(whole.columns(columns.begin, columns.size()), band.storage);
    }
    return band.storage;
  }

  const float *bias_, *scale_;
  const Array* weight_;
  Index group_, depth_;
  int format_;
  Order order_;
};

// The layers of a call, in one group.
class DenseGroup {
 public:
  DenseGroup(const Call& call, Index group, Index* numbers)
      : depth(call.operands[0].dims[2]),
        x{Floats(call.operands[0]) + group * call.operands[0].size(1, 3), depth, numbers},
        kept(list_rows(group_of<bool>(call.operands[1], group), 0, call.operands[0].dims[1],
                       numbers)),
        call_(call),
        rows_(call.operands[0].dims[1]),
        mask_(group_of<bool>(call.operands[1], group)),
        residual_(group_of<float>(call.operands[2], group)),
        activation_(call.number("activation")),
        slope_(call.number("slope")),
        is_gated_(call.number("gated")) {
    while (results_ < kMostLayers && call.results[results_].rank) ++results_;
    for (int i = 0; i < results_ + is_gated_; ++i) {
      layers_[i] = Projection(call, i, call.results[is_gated_ ? 0 : i], group);
      is_packed_ &= layers_[i].is_packed();
    }
  }

  // left_of(rows, buffer) returns a range of the kept rows of x as the left operand. Each row has
  // `row_floats` in the buffer. `Largest` is the largest format that a weight may have.
  template <class Largest, class F>
  void run(Index row_floats, const F& left_of) const {
    const Plan plan = make_plan();
    const Index unit_floats = is_packed_ ? 0 : Largest::words(depth, plan.unit);
    const Index band_floats = plan.band_units * unit_floats;
    const Index up_floats = is_gated_ * plan.block_rows * padded(plan.band_units * plan.unit);
    const Index left_floats = plan.block_rows * row_floats;
    const Index worker_floats = (1 + is_gated_) * band_floats + up_floats + left_floats;
    float* const scratch = worker_floats ? call_.scratch(plan.workers * worker_floats) : nullptr;
    // The band and the block that each worker holds. Each pair has a cache line.
    const RowsOf<Index> held{worker_floats ? scratch_indices(call_, 8 * plan.workers) : nullptr, 8};
    if (held.data) std::memset(held.data, -1, 8 * plan.workers * sizeof(Index));

    run_pieces(call_, plan.workers, plan.bands * plan.blocks, [&](Index worker, Index piece) {
      const Index band = plan.by_rows ? piece % plan.bands : piece / plan.blocks;
      const Index block = plan.by_rows ? piece / plan.bands : piece % plan.blocks;
      const Range groups = Range{0, ceil_div(kept, kRowGroup)}.part(block, plan.blocks);
      const Index row = groups.begin * kRowGroup, rows = lesser(kept, groups.end * kRowGroup) - row;
      float* const own = scratch + worker * worker_floats;
      const bool is_filled = held.data && std::exchange(held[worker][0], band) == band;
      const bool has_rows = held.data && std::exchange(held[worker][1], block) == block;
      const auto left = left_of({row, row + rows}, {own + worker_floats - left_floats, has_rows});
      const Range units = Range{0, plan.units}.part(band, plan.bands);
      for (Index i = 0, first = 0; i < results_; first += ceil_div(layers_[i++].width, plan.unit)) {
        const Projection& layer = layers_[i];
        const Range columns{greater<Index>(0, units.begin - first) * plan.unit,
                            lesser(layer.width, (units.end - first) * plan.unit)};
        if (columns.size() <= 0) continue;
        if (kept < rows_) fill_masked_rows(layer, {row, row + rows}, columns);
        if (!kept) continue;
        float* const storage = own + greater<Index>(0, first - units.begin) * unit_floats;
        const ListedRows<float> out{layer.y + columns.begin, layer.width, x.numbers + row};
        layer.multiply(left, rows, out, columns, {storage, is_filled});
        const ListedRows<float> up{own + 2 * band_floats, padded(columns.size()), kInOrder.numbers};
        if (is_gated_) {
          layers_[1].multiply(left, rows, up, columns, {own + band_floats, is_filled});
        }
        for (Index r = 0; r < rows; ++r) {
          finish(out[r], out[r] - layer.y, columns.size(), is_gated_ ? up[r] : nullptr);
        }
      }
    });
  }

  const Index depth;
  const AnyRows x;
  const Index kept;

 private:
  static constexpr int kMostLayers = (Call::kMaxArrays - 3) / 3;
  static constexpr Index kBlockRows = Matrix::kBlockRows;
  static constexpr Index kRowGroup = 12;  // every full tile's height divides it

  // The columns are counted in `units` of `unit`, and each layer begins a new one.
  struct Plan {
    Index unit, units, bands, band_units, blocks, block_rows, workers;
    bool by_rows;  // whether a worker's consecutive pieces share their rows, or their band
  };

  Plan make_plan() const {
    constexpr Index kBandWeights = 1 << 19, kPiecesPerWorker = 4;
    const Index unit = kept <= kFewRows ? 2 * kStrip : kTileWidth, sides = 1 + is_gated_;
    Index units = 0;
    for (int i = 0; i < results_; ++i) units += ceil_div(layers_[i].width, unit);
    if (!units) return {unit, 0, 0, 0, 0, 0, 1, false};
    const Index fewest_blocks = greater<Index>(1, ceil_div(kept, kBlockRows));
    // Fetching a weight takes as long as multiplying some rows by it.
    const Index workers =
        count_workers(call_, fewest_blocks * units, (kept + 8) * depth * units * unit * sides);
    // A worker keeps to its own rows where it can, since those are in its cache from the last op.
    const bool by_rows = is_packed_ && fewest_blocks >= workers;
    const Index blocks = by_rows ? round_up(fewest_blocks, workers) : fewest_blocks;
    const Index widest = lesser(Projection::kBandWidth, kBandWeights / depth) / sides;
    const Index wanted = greater(ceil_div(units, greater<Index>(1, widest / unit)),
                                 workers > 1 ? ceil_div(kPiecesPerWorker * workers, blocks) : 1);
    const Index bands =
        lesser(units, by_rows ? wanted : round_up(wanted, lesser<Index>(workers, 2)));
    return {unit,    units,  bands, ceil_div(units, bands), blocks, lesser(kept, kBlockRows),
            workers, by_rows};
  }

  // Applies what follows the product to `count` elements at this offset in the result.
  __attribute__((noinline)) void finish(float* y, Index offset, Index count,
                                        const float* up) const {
    if (activation_) activate(y, count, activation_, slope_);
    if (up) for_vectors(count, [=](auto at) JN_LAMBDA { at.set(y, at(y) * at(up)); });
    if (residual_) add(residual_ + offset, y, count);
  }

  // Writes the masked rows that follow a block of the kept ones, and those before the first block.
  void fill_masked_rows(const Projection& layer, Range block, Range columns) const {
    const Index begin = block.begin ? x.numbers[block.begin] : 0;
    const Index end = block.end < kept ? x.numbers[block.end] : rows_;
    // Without a residual they all give the same result, so the later ones copy the first.
    const float* first = nullptr;
    for (Index row = begin; row < end; ++row) {
      if (mask_[row]) continue;
      float* const out = layer.y + row * layer.width + columns.begin;
      copy(first ? first : layer.bias(columns), out, columns.size());
      const float* const up = is_gated_ ? layers_[1].bias(columns) : nullptr;
      if (!first) finish(out, out - layer.y, columns.size(), up);
      if (!residual_) first = out;
    }
  }

  const Call& call_;
  const Index rows_;
  const bool* const mask_;
  const float* const residual_;
  const int activation_;
  const float slope_;
  const bool is_gated_;
  bool is_packed_ = true;  // all the weights
  int results_ = 0;
  Projection layers_[kMostLayers];
};

template <class F>
void for_groups(const Call& call, const F& f) {
  Index* const numbers = scratch_indices(call, call.operands[0].dims[1]);
  for (Index group = 0; group < call.operands[0].dims[0]; ++group) {
    f(DenseGroup(call, group, numbers));
  }
}

#ifndef JAXNETS_INT8_ONLY
void dense(const Call& call, bool rounds) {
  for_groups(call, [&](const DenseGroup& g) {
    if (!kPairs && !rounds) {
      return g.run<format::Float32>(0, [&](Range rows, Buffer) {
        return Matrix::Left{g.x.data.in_float32(), g.depth, g.x.numbers + rows.begin};
      });
    }
    g.run<RoundedBand>(RoundedRows::stride(g.depth), [&](Range rows, Buffer buffer) {
      const RoundedRows left(g.depth, buffer.storage);
      if (!buffer.is_filled) left.fill(g.x.from(rows.begin), rows.size());
      return left;
    });
  });
}
#endif

#ifndef JAXNETS_BFLOAT16_ONLY
void dense_int8(const Call& call) {
  const Index rows = call.operands[0].dims[1], depth = call.operands[0].dims[2];
  const Index stride = (ceil_div<Index>(depth, 64) | 1) * 64;
  const bool paired = call.number("input_bits") > 8;
  const QuantizedRows left{
      {reinterpret_cast<uint8_t*>(call.scratch((rows << paired) * stride / 4)), stride},
      reinterpret_cast<QuantizedRows::Scaling*>(call.scratch(2 * rows << paired)),
      paired};
  for_groups(call, [&](const DenseGroup& g) {
    const Index step = ceil_div(kTaskElements / 4, depth);
    parallel_for(call, ceil_div(g.kept, step), [&](Index task) {
      for (Index r = task * step; r < lesser(g.kept, (task + 1) * step); ++r) {
        left.set(r, g.x[r].in_float32(), depth);
      }
    });
    g.run<format::Int8>(0, [&](Range rows, Buffer) { return left.from(rows.begin); });
  });
}
#endif

}  // namespace
}  // namespace jaxnets
