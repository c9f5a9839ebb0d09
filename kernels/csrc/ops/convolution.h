// Convolution, and its gradients. The input's gradient is a convolution too, with the
// stride and the spread (the input dilation) exchanged, and the weights flipped and transposed.
//
// A convolution is an implicit matrix product of windows by weights: a `WindowProduct` reads the
// windows from a `Patch` through two tables of offsets, so no im2col matrix is written. A patch is
// sized for L2, and is multiplied in blocks of 96 pixels by 64 outputs by up to 384 of the depth.
// A block that is to be pooled stays in L1, and only the pooled result is written. The weight's
// gradient is the same product with the two tables exchanged.
//
// Vectors run along a group's outputs, or if those are too few, along its inputs. Depthwise layers
// go to `depthwise.h`, most 3x3 layers to `winograd.h`, and long sequences to
// `winograd_sequences.h`.
//
// If the products round, a patch is a rounded copy, and the weights are rounded as they are packed.
// The operands may then be bfloat16, and `packed` must be rounded already. Winograd's algorithm
// runs in float32 on the rounded values. A depthwise layer rounds nothing, and its weight must have
// the dtype of x.
//
//   x         (batch, height, width, inputs)
//   windows   int32 (2, 6), for `Windows`. A pooling window's sides are 1, 2 or 4, and it needs at
//             least 8 outputs in a group.
//   weight    (taps, inputs / groups, outputs); with the attribute "transposed", that of the layer
//             whose gradient this is
//   packed    a `Matrix` for each group, in place of the weight; may be empty
//   scale     (outputs), for `Epilogue`; may be empty
//   shift     (outputs), for `Epilogue`; may be empty
//   residual  shaped like the result, for `Epilogue`; may be empty
#pragma once

#include <new>

#include "../convolution_chain.h"
#include "../depthwise.h"
#include "../window_product.h"
#include "../winograd_gradient.h"
#include "../winograd_sequences.h"

namespace jaxnets {
namespace {

class Convolution {
 public:
  Convolution(const Call& call, const Array& x, const Array& y, const Array& windows, bool rounds)
      : call_(call),
        w_(x, y, windows),
        x_(x),
        cotangent_(y),
        y_(floats(y)),
        groups_(call.number("groups")),
        depth_(w_.inputs / groups_),
        width_(w_.outputs / groups_),
        is_depthwise_(depth_ == 1 && width_ == 1),
        rounds_(rounds && !is_depthwise_),
        is_narrow_(width_ <= kLanes / 4 + 1 && depth_ >= kLanes),
        by_winograd_(call.number("winograd") && winograd::is_faster(w_, groups_)),
        units_(is_depthwise_ ? 1 : groups_ * ceil_div(width_, kUnit)) {}

  void forward(const Array& weight, const Array& packed, const Array& scale, const Array& shift,
               const Array& residual) const {
    if (kPairs && (depth_ == 1 || is_narrow_ || by_winograd_)) {
      return run_without_pairs("convolution_bfloat16", call_);
    }
    const Epilogue epilogue(call_, w_, scale, shift, residual, y_);
    const bool transposed = call_.number("transposed");
    if (!kPairs && is_depthwise_) {
      return x_.visit([&](const auto* x) {
        Depthwise(call_, w_, data_like(x, weight), transposed).run(x, epilogue, y_);
      });
    }
    float* const storage = packed.elements ? floats(packed) : pack(weight, transposed);
    if (!kPairs && by_winograd_) {
      return winograd::convolve(call_, w_, x_, rounds_, matrix(storage, 0), epilogue, y_);
    }
    if (!kPairs && call_.number("winograd") && winograd::Sequences::is_faster(w_, groups_)) {
      return winograd::Sequences(call_, w_, x_, rounds_, matrix(storage, 0), epilogue, y_).run();
    }
    const float* const columns = is_narrow_ ? unpack_columns(storage) : nullptr;
    // Where the columns alone can occupy the threads, fewer patches read the weights less often.
    const Index blocks = units_ >= 2 * call_.threads() ? 2 : 1;
    const Patches patches = cut(w_.pixels() / (4 * call_.threads()), blocks * kBlockPixels);
    const Index wanted = ceil_div<Index>(8 * call_.threads(), patches.count());
    const Index parts = is_narrow_ ? 1 : lesser(units_, wanted);
    const auto form = kPairs ? Patch::kPaired : rounds_ ? Patch::kRounded : Patch::kExact;
    in_pieces(patches, form, patches.count() * parts, [&](Worker& worker, Index piece) {
      worker.patch.for_phases(piece / parts, [&] {
        if (!kPairs && is_narrow_) return dot_products(worker.patch, columns, epilogue);
        multiply(worker, Range{0, units_}.part(piece % parts, parts), storage, epilogue);
      });
    });
  }

  // Here `y` is the cotangent.
  void weight_gradient(float* result) const {
    if (kPairs && (is_depthwise_ || by_winograd_)) {
      return run_without_pairs("convolution_weight_gradient_bfloat16", call_);
    }
    if (!kPairs && by_winograd_) {
      return winograd::weight_gradient(call_, w_, x_, cotangent_, rounds_, result);
    }
    const Patches patches = cut(w_.pixels() / PartialSums::kPieces, kBlockPixels);
    const Index rows = w_.taps() * depth_;
    const PartialSums runs(call_, result, rows * w_.outputs,
                           lesser(ceil_div(PartialSums::kPieces, units_), patches.count()));
    const Index parts = lesser(units_, ceil_div<Index>(2 * call_.threads(), runs.count));
    // Here pairs are of pixels, and are made from the patch, which need only be float32.
    const auto form = x_.is_bfloat16 || (rounds_ && !kPairs) ? Patch::kRounded : Patch::kExact;
    in_pieces(patches, form, runs.count * parts, [&](Worker& worker, Index piece) {
      const Range units = Range{0, units_}.part(piece % parts, parts);
      const Range own = Range{0, patches.count()}.part(piece / parts, runs.count);
      const Range columns = is_depthwise_
                                ? Range{0, w_.outputs}
                                : Range{unit(units.begin).channel, unit(units.end).channel};
      float* const sums = runs.sums(piece / parts);
      for (Index r = 0; r < rows; ++r)
        fill(sums + r * w_.outputs + columns.begin, columns.size(), 0);
      for (Index patch = own.begin; patch < own.end; ++patch) {
        worker.patch.for_phases(patch, [&] {
          is_depthwise_ ? add_depthwise(worker.patch, sums) : add_products(worker, units, sums);
        });
      }
    });
    runs.add_up();
  }

 private:
  static constexpr Index kUnit = 64;  // columns that are multiplied and finished together
  // The block sizes of the forward product, and the pixels in a block of the weight's gradient.
  static constexpr Index kBlockPixels = 96, kBlockDepth = 384, kSummedPixels = 128 << kPairs;

  struct Worker {
    Patch patch;
    Index *offsets, *rows;  // for each channel of each tap: in the patch, and in the weights
    float* block;  // partial sums and outputs to be pooled, or a packed block of the cotangent
    float* pairs;  // with `kPairs`: the weights of one stage of a `WindowProduct`
    const float* paired_from = nullptr;  // the first of those weights
  };

  // Up to `kUnit` columns of one group. `channel` is the output channel of the first.
  struct Unit {
    Index group, column, width, channel;
  };

  Unit unit(Index number) const {
    const Index each = units_ / groups_, group = number / each, column = number % each * kUnit;
    return {group, column, lesser(kUnit, width_ - column), group * width_ + column};
  }

  Matrix matrix(float* storage, Index group) const {
    const Index rows = w_.taps() * depth_;
    return Matrix(rows, width_, storage + group * Matrix::floats(rows, width_));
  }

  // A patch should fit in L2, and have enough pixels to be worth a pass over the weights.
  Patches cut(Index wanted, Index fewest) const {
    const Index phases = w_.down.spread * w_.across.spread;
    const Index floats = w_.inputs * w_.down.stride * w_.across.stride + w_.outputs * phases;
    return {w_, clamp(lesser(wanted / phases, (1 << 16) / floats), fewest, 1024)};
  }

  template <class F>
  void in_pieces(const Patches& patches, Patch::Form form, Index pieces, const F& f) const {
    const Index rows = w_.taps() * depth_;
    const Index count = count_workers(call_, pieces, w_.pixels() * (rows + 16) * w_.outputs);
    auto* const workers = reinterpret_cast<Worker*>(call_.scratch(count * sizeof(Worker) / 4));
    for (Index i = 0; i < count; ++i) {
      new (workers + i) Worker{
          {call_, w_, patches, x_, form, groups_},
          scratch_indices(call_, rows),
          scratch_indices(call_, rows),
          call_.scratch(greater(2 * kBlockPixels * kUnit, Matrix::floats(kSummedPixels, kUnit))),
          kPairs ? call_.scratch(Matrix::floats(kBlockDepth, WindowProduct::kWidth)) : nullptr};
    }
    run_pieces(call_, count, pieces, [&](Index worker, Index piece) { f(workers[worker], piece); });
  }

  float* pack(Floats weight, bool transposed) const {
    const Index size = Matrix::floats(w_.taps() * depth_, width_), slabs = ceil_div(depth_, kUnit);
    const Index pieces = groups_ * w_.taps() * slabs;
    float* const storage = call_.scratch(groups_ * size);
    run_pieces(
        call_, count_workers(call_, pieces, 8 * groups_ * size), pieces, [&](Index, Index piece) {
          const Index group = piece / slabs / w_.taps(), tap = piece / slabs % w_.taps();
          const Index k = piece % slabs * kUnit;
          const Index count = lesser(kUnit, depth_ - k);
          const RoundingMatrixOf<false> slab(
              count, matrix(storage, group).rows(tap * depth_ + k, count), rounds_);
          if (transposed) {
            const Index row = (w_.taps() - 1 - tap) * width_;
            slab.pack_transposed({weight + (row * w_.inputs + group * depth_ + k), w_.inputs});
          } else {
            const Index row = tap * depth_ + k;
            slab.pack({weight + (row * w_.outputs + group * width_), w_.outputs});
          }
        });
    return storage;
  }

  // Fills the worker's two tables for each channel, or pair of them, of each tap, and returns their
  // count.
  Index list_channels(Worker& worker) const {
    const Patch& patch = worker.patch;
    const Index words = patch.group_floats, each = words < depth_ ? 2 : 1;
    for (Index t = 0, k = 0; t < patch.tap_count; ++t) {
      for (Index c = 0; c < words; ++c, ++k) {
        worker.offsets[k] = patch.tap_offsets[t] + c;
        worker.rows[k] = patch.taps[t] * depth_ + c * each;
      }
    }
    return patch.tap_count * words;
  }

  // The patch's pixels in the result, from this channel on.
  ListedRows<float> results(const Patch& patch, Index channel = 0) const {
    return {y_ + patch.first_target * w_.outputs + channel, w_.outputs, patch.targets};
  }

  void multiply(Worker& worker, Range units, float* storage, const Epilogue& epilogue) const {
    const Patch& patch = worker.patch;
    const Index depth = list_channels(worker), pooled = epilogue.pooled;
    const Index count = patch.pixel_count / pooled;
    const Index blocks = ceil_div(count, kBlockPixels / pooled);
    for (Index number = units.begin; number < units.end; ++number) {
      const Unit u = unit(number);
      const Matrix weights = matrix(storage, u.group);
      const RowsOf<float> held{worker.block + kBlockPixels * kUnit, round_up(u.width, kStrip)};
      for (Index block = 0; block < blocks; ++block) {
        const Range own = Range{0, count}.part(block, blocks);
        const ListedRows<float> y = results(patch, u.channel).from(own.begin);
        const ListedRows<float> out =
            pooled > 1 ? ListedRows<float>{held.data, held.stride, kInOrder.numbers} : y;
        WindowProduct product;
        product.windows = {patch.data + u.group * patch.group_floats,
                           patch.sources + own.begin * pooled, nullptr};
        product.pixels = own.size() * pooled, product.partial = worker.block;
        for (Index j = 0; j < u.width; j += WindowProduct::kWidth) {
          product.width = lesser(WindowProduct::kWidth, u.width - j);
          product.y = out.from_column(j), product.channel = u.channel + j;
          product.residual = epilogue.residual_of(y.data + j);
          multiply_in_stages(product, worker, depth, weights, u.column + j, epilogue);
        }
        epilogue.finish(out, product.pixels, u.width);
        for (Index q = 0; pooled > 1 && q < own.size(); ++q) {
          const RowsOf<float> window = held.from(q * pooled);
          epilogue.pool([&](Index i) JN_LAMBDA { return window[i]; }, y[q], u.width);
        }
      }
    }
  }

  // Runs the product over the whole depth, at most `kBlockDepth` at a time.
  void multiply_in_stages(WindowProduct& product, Worker& worker, Index depth,
                          const Matrix& weights, Index column, const Epilogue& epilogue) const {
    const Index step = depth > kBlockDepth ? ceil_div(depth, ceil_div(depth, kBlockDepth)) : depth;
    const auto top = [&](Index k, Index j) {
      return weights.element(depth ? worker.rows[k] : 0, j);
    };
    product.strip_step = weights.element(0, kStrip) - weights.element(0, 0);
    Index k = 0;
    do {
      // The taps of a phase need not be neighbours among the weights.
      Index count = lesser(step, depth - k);
      while (!kPairs && count && worker.rows[k + count - 1] - worker.rows[k] >= count) {
        count = (k + count - 1) / depth_ * depth_ - k;
      }
      product.windows.columns = worker.offsets + k, product.depth = count;
      product.weights = top(k, column), product.is_first = k == 0;
      if constexpr (kPairs) pair_weights(product, worker, k, weights, column);
      k += count;
      product.is_last = k == depth;
      product.next_weights = kPairs      ? product.weights
                             : k < depth ? top(k, column)
                                         : top(0, column + WindowProduct::kWidth);
      product.run(epilogue);
    } while (k < depth);
  }

  // Gives a stage, which begins at `first` in the worker's tables, its weights in pairs.
  void pair_weights(WindowProduct& product, Worker& worker, Index first, const Matrix& weights,
                    Index column) const {
    const Matrix pairs(product.depth, product.width, worker.pairs);
    const float* const from = std::exchange(product.weights, pairs.element(0, 0));
    product.strip_step = Matrix::floats(product.depth, kStrip);
    if (!product.depth || std::exchange(worker.paired_from, from) == from) return;
    const Index words = worker.patch.group_floats;
    for (Index j = 0; j < product.width; j += kLanes) {
      for (Index k = 0, c = first % words; k < product.depth; ++k, c = c + 1 < words ? c + 1 : 0) {
        const float* const row = weights.element(worker.rows[first + k], column + j);
        store(pairs.element(k, j),
              paired(load(row), 2 * c + 1 < depth_ ? load(row + kStrip) : Vec{}));
      }
    }
  }

  void add_products(Worker& worker, Range units, float* sums) const {
    const Patch& patch = worker.patch;
    const Index rows = list_channels(worker), blocks = ceil_div(patch.pixel_count, kSummedPixels);
    for (Index number = units.begin; rows && number < units.end; ++number) {
      const Unit u = unit(number);
      for (Index block = 0; block < blocks; ++block) {
        const Range pixels = Range{0, patch.pixel_count}.part(block, blocks);
        const RoundingMatrix g(pixels.size(), u.width, worker.block, rounds_);
        g.pack({cotangent_ + (patch.first_target * w_.outputs + u.channel), w_.outputs,
                patch.targets + pixels.begin});
        const Gathered windows{patch.data + u.group * depth_, worker.offsets,
                               patch.sources + pixels.begin};
        const ListedRows<float> out{sums + u.channel, w_.outputs, worker.rows};
        if constexpr (!kPairs) g.words.multiply(windows, rows, out, 0, u.width, true);
        // Pairs are made from runs of channels that are neighbours in the patch and in the weights.
        for (Index k = 0, end = 0; kPairs && k < rows; k = end) {
          do end += depth_;
          while (end < rows && worker.offsets[end] - worker.offsets[k] == end - k &&
                 worker.rows[end] - worker.rows[k] == end - k);
          g.multiply_transposed({windows[k], 1, windows.columns}, end - k, {out[k], out.stride}, 0,
                                u.width, true);
        }
      }
    }
  }

  // Calls f(count, x, y) for `kCount` pixels at a time and then for single ones, with their places
  // in the patch and in the output.
  template <int kCount, class F>
  JN_INLINE void for_pixels(const Patch& patch, const F& f, Index p = 0) const {
    for (; p + kCount <= patch.pixel_count; p += kCount) {
      const float* x[kCount];
      float* y[kCount];
      repeat<kCount>([&](int i) JN_LAMBDA {
        x[i] = patch.data + patch.sources[p + i], y[i] = results(patch)[p + i];
      });
      f(std::integral_constant<int, kCount>(), x, y);
    }
    if constexpr (kCount > 1) for_pixels<1>(patch, f, p);
  }

  // Returns the weights rearranged as (outputs, taps, inputs / groups).
  const float* unpack_columns(float* storage) const {
    const Index rows = w_.taps() * depth_;
    float* const columns = call_.scratch(w_.outputs * rows);
    for (Index c = 0; c < w_.outputs; ++c) {
      const float* const top = matrix(storage, c / width_).element(0, c % width_);
      for (Index k = 0; k < rows; ++k) columns[c * rows + k] = top[k * kStrip];
    }
    return columns;
  }

  __attribute__((noinline)) void dot_products(const Patch& patch, const float* columns,
                                              const Epilogue& epilogue) const {
    const Index depth = depth_, rows = w_.taps() * depth;
    for (Index c = 0; c < w_.outputs; ++c) {
      const Index first = c / width_ * depth;
      const auto this_channel = [c](const float* channels) { return splat(channels[c]); };
      const auto f = epilogue.begin(this_channel, 0);
      for_pixels<8>(patch, [&](auto count, const float** x, float** y) JN_LAMBDA {
        constexpr int kCount = decltype(count)::value;
        Vec sums[8] = {};
        for (Index t = 0; t < patch.tap_count; ++t) {
          for_vectors(depth, [&](auto at) JN_LAMBDA {
            const Vec factor = at(columns + c * rows + patch.taps[t] * depth);
            const decltype(at) tap{at.offset + first + patch.tap_offsets[t], at.count};
            repeat<kCount>([&](int i) JN_LAMBDA { sums[i] += factor * tap(x[i]); });
          });
        }
        const Vec totals[] = {combine_lanes_of_four<Sum>(sums),
                              combine_lanes_of_four<Sum>(sums + 4)};
        repeat<kCount>([&](int i) JN_LAMBDA {
          const Vec total = splat(totals[i / 4][i % 4]);
          const float* const residual = epilogue.residual_of(y[i]);
          y[i][c] = (residual ? f(total, this_channel(residual)) : f(total))[0];
        });
      });
    }
    epilogue.finish(results(patch), patch.pixel_count, w_.outputs);
  }

  __attribute__((noinline)) void add_depthwise(const Patch& patch, float* sums) const {
    const Index channels = w_.outputs;
    const Floats cotangent = cotangent_;
    for_pixels<6>(patch, [&](auto count, const float** x, float** y) JN_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      for_vectors(channels, [&](auto at) JN_LAMBDA {
        Vec g[kCount];
        repeat<kCount>([&](int i) JN_LAMBDA { g[i] = at(cotangent + (y[i] - y_)); });
        for (Index t = 0; t < patch.tap_count; ++t) {
          const decltype(at) tap{at.offset + patch.tap_offsets[t], at.count};
          Vec sum{};
          repeat<kCount>([&](int i) JN_LAMBDA { sum += g[i] * tap(x[i]); });
          float* const row = sums + patch.taps[t] * channels;
          at.set(row, at(row) + sum);
        }
      });
    });
  }

  const Call& call_;
  const Windows w_;
  const Floats x_, cotangent_;
  float* const y_;
  const Index groups_, depth_, width_;  // the last two are a group's inputs and outputs
  const bool is_depthwise_, rounds_, is_narrow_, by_winograd_;
  const Index units_;
};

// (x, windows, weight, packed, scale, shift, residual) -> y
void convolution(const Call& call, bool rounds) {
  const Array *in = call.operands, &y = call.results[0];
  Convolution(call, in[0], y, in[1], rounds).forward(in[2], in[3], in[4], in[5], in[6]);
}

// (x, layers, then a weight, a scale and a shift for each layer) -> y
void convolution_chain(const Call& call, bool rounds) {
  const auto exact = [](const Call& layer) { convolution(layer, false); };
  const auto rounded = [](const Call& layer) { convolution(layer, true); };
  const auto add_to = [](const float* from, float* to, Index length) { add(from, to, length); };
  run_convolution_chain(call, {rounds ? +rounded : +exact, add_to});
}

// (x, windows, the cotangent of y) -> the cotangent of the weight
void convolution_weight_gradient(const Call& call, bool rounds) {
  const Array* in = call.operands;
  Convolution(call, in[0], in[2], in[1], rounds).weight_gradient(floats(call.results[0]));
}

}  // namespace
}  // namespace jaxnets
