// Convolution in float32, and its gradients. The input's gradient is a convolution too, with the
// stride and the spread (the input dilation) exchanged, and the weights flipped and transposed.
//
// A convolution is an implicit matrix product of windows by weights: the tiles of `gemm.h` read the
// windows from a `Patch` through two tables of offsets, so no im2col matrix is written. A patch is
// sized for L2, and is multiplied in blocks of 96 pixels by 64 outputs by up to 384 of the depth.
// The weight's gradient is the same product with the two tables exchanged.
//
// Vectors run along a group's outputs. If those are too few they run along its inputs, and in a
// depthwise layer along the groups. Most 3x3 layers go to `winograd.h`.
//
//   x        (batch, height, width, inputs)
//   windows  int32 (2, 5), for `Windows`
//   weight   (taps, inputs / groups, outputs); with the attribute "transposed", that of the layer
//            whose gradient this is
//   packed   from `pack`, for each group, in place of the weight; may be empty
//   scale    (outputs), for `Epilogue`; may be empty
//   shift    (outputs), for `Epilogue`; may be empty
#pragma once

#include <new>

#include "../winograd.h"

namespace jaxnets {
namespace {

class Convolution {
 public:
  Convolution(const Call& call, const Array& x, const Array& y, const Array& windows)
      : call_(call),
        w_(x, y, windows),
        x_(floats(x)),
        y_(floats(y)),
        groups_(call.number("groups")),
        depth_(w_.inputs / groups_),
        width_(w_.outputs / groups_),
        is_depthwise_(depth_ == 1 && width_ == 1),
        is_narrow_(width_ <= kLanes / 4 + 1 && depth_ >= kLanes),
        by_winograd_(call.number("winograd") && winograd::is_faster(w_, groups_)),
        units_(is_depthwise_ ? 1 : groups_ * ceil_div(width_, kUnit)) {}

  void forward(const Array& weight, const Array& packed, const Epilogue& epilogue) const {
    const bool transposed = call_.number("transposed");
    float* const storage = is_depthwise_     ? nullptr
                           : packed.elements ? floats(packed)
                                             : pack(floats(weight), transposed);
    if (by_winograd_) return winograd::convolve(call_, w_, x_, matrix(storage, 0), epilogue, y_);
    const float* const columns = is_narrow_ ? unpack_columns(storage) : nullptr;
    const Patches patches = cut(w_.pixels() / (4 * call_.threads()));
    const Index wanted = ceil_div<Index>(8 * call_.threads(), patches.count());
    const Index parts = is_narrow_ ? 1 : lesser(units_, wanted);
    in_pieces(patches, patches.count() * parts, [&](Worker& worker, Index piece) {
      worker.patch.for_phases(piece / parts, [&] {
        if (is_depthwise_) return depthwise(worker.patch, floats(weight), transposed, epilogue);
        if (is_narrow_) return dot_products(worker.patch, columns, epilogue);
        multiply(worker, Range{0, units_}.part(piece % parts, parts), storage, epilogue);
      });
    });
  }

  // Here `y` is the cotangent.
  void weight_gradient(float* result) const {
    if (by_winograd_) return winograd::weight_gradient(call_, w_, x_, y_, result);
    const Patches patches = cut(w_.pixels() / PartialSums::kPieces);
    const Index rows = w_.taps() * depth_;
    const PartialSums runs(call_, result, rows * w_.outputs,
                           lesser(ceil_div(PartialSums::kPieces, units_), patches.count()));
    const Index parts = lesser(units_, ceil_div<Index>(2 * call_.threads(), runs.count));
    in_pieces(patches, runs.count * parts, [&](Worker& worker, Index piece) {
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
  static constexpr Index kBlockPixels = 96, kBlockDepth = 384, kSummedPixels = 128;

  struct Worker {
    Patch patch;
    Index *offsets, *rows;  // for each channel of each tap: in the patch, and in the weights
    float* block;           // a packed block of the cotangent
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
    return Matrix(rows, width_, storage + group * Matrix::floats(rows, width_)).unbiased();
  }

  // A patch should fit in L2, and have enough pixels to be worth a pass over the weights.
  Patches cut(Index wanted) const {
    const Index phases = w_.down.spread * w_.across.spread;
    const Index floats = w_.inputs * w_.down.stride * w_.across.stride + w_.outputs * phases;
    return {w_, clamp(lesser(wanted / phases, (1 << 16) / floats), kBlockPixels, 1024)};
  }

  template <class F>
  void in_pieces(const Patches& patches, Index pieces, const F& f) const {
    const Index rows = w_.taps() * depth_;
    const Index count = count_workers(call_, pieces, w_.pixels() * (rows + 16) * w_.outputs);
    auto* const workers = reinterpret_cast<Worker*>(call_.scratch(count * sizeof(Worker) / 4));
    for (Index i = 0; i < count; ++i) {
      new (workers + i) Worker{{call_, w_, patches, x_},
                               scratch_indices(call_, rows),
                               scratch_indices(call_, rows),
                               call_.scratch(Matrix::floats(kSummedPixels, kUnit))};
    }
    run_pieces(call_, count, pieces, [&](Index worker, Index piece) { f(workers[worker], piece); });
  }

  float* pack(const float* weight, bool transposed) const {
    const Index size = Matrix::floats(w_.taps() * depth_, width_), slabs = ceil_div(depth_, kUnit);
    const Index pieces = groups_ * w_.taps() * slabs;
    float* const storage = call_.scratch(groups_ * size);
    run_pieces(
        call_, count_workers(call_, pieces, 8 * groups_ * size), pieces, [&](Index, Index piece) {
          const Index group = piece / slabs / w_.taps(), tap = piece / slabs % w_.taps();
          const Index k = piece % slabs * kUnit;
          const Matrix slab =
              matrix(storage, group).rows(tap * depth_ + k, lesser(kUnit, depth_ - k));
          if (transposed) {
            const Index row = (w_.taps() - 1 - tap) * width_;
            slab.pack_transposed({weight + row * w_.inputs + group * depth_ + k, w_.inputs});
          } else {
            const Index row = tap * depth_ + k;
            slab.pack(RowsOf<const float>{weight + row * w_.outputs + group * width_, w_.outputs},
                      nullptr);
          }
        });
    return storage;
  }

  // Fills the worker's two tables for each channel of each tap, and returns their count.
  Index list_channels(Worker& worker) const {
    const Patch& patch = worker.patch;
    for (Index t = 0, k = 0; t < patch.tap_count; ++t) {
      for (Index c = 0; c < depth_; ++c, ++k) {
        worker.offsets[k] = patch.tap_offsets[t] + c, worker.rows[k] = patch.taps[t] * depth_ + c;
      }
    }
    return patch.tap_count * depth_;
  }

  void multiply(Worker& worker, Range units, float* storage, const Epilogue& epilogue) const {
    const Patch& patch = worker.patch;
    const Index depth = list_channels(worker), blocks = ceil_div(patch.pixel_count, kBlockPixels);
    const Index step = depth ? ceil_div(depth, ceil_div(depth, kBlockDepth)) : 0;
    for (Index number = units.begin; number < units.end; ++number) {
      const Unit u = unit(number);
      for (Index block = 0; block < blocks; ++block) {
        const Range pixels = Range{0, patch.pixel_count}.part(block, blocks);
        const ListedRows<float> out{y_ + u.group * width_, w_.outputs,
                                    patch.targets + pixels.begin};
        for (Index p = 0; !depth && p < pixels.size(); ++p) fill(out[p] + u.column, u.width, 0);
        for (Index k = 0, count; k < depth; k += count) {
          // The taps of a phase need not be neighbours among the weights.
          count = lesser(step, depth - k);
          while (worker.rows[k + count - 1] - worker.rows[k] >= count) {
            count = (k + count - 1) / depth_ * depth_ - k;
          }
          const Gathered windows{patch.data + u.group * depth_, patch.sources + pixels.begin,
                                 worker.offsets + k};
          matrix(storage, u.group)
              .rows(worker.rows[k], count)
              .multiply(windows, pixels.size(), out, u.column, u.column + u.width, k > 0);
        }
        epilogue.apply(out.from_column(u.column), pixels.size(), u.channel, u.width);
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
        const Matrix g = Matrix(pixels.size(), u.width, worker.block).unbiased();
        g.pack(ListedRows<float>{y_ + u.channel, w_.outputs, patch.targets + pixels.begin},
               nullptr);
        const Gathered windows{patch.data + u.group * depth_, worker.offsets,
                               patch.sources + pixels.begin};
        g.multiply(windows, rows, ListedRows<float>{sums + u.channel, w_.outputs, worker.rows}, 0,
                   u.width, true);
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
        x[i] = patch.data + patch.sources[p + i], y[i] = y_ + patch.targets[p + i] * w_.outputs;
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
        repeat<kCount>([&](int i) JN_LAMBDA { y[i][c] = totals[i / 4][i % 4]; });
      });
    }
    epilogue.apply({y_, w_.outputs, patch.targets}, patch.pixel_count, 0, w_.outputs);
  }

  __attribute__((noinline)) void depthwise(const Patch& patch, const float* weight, bool flipped,
                                           const Epilogue& epilogue) const {
    const Index channels = w_.outputs, tap_step = flipped ? -channels : channels;
    if (flipped) weight += (w_.taps() - 1) * channels;
    for_pixels<6>(patch, [&](auto count, const float** x, float** y) JN_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      for_vectors(channels, [&](auto at) JN_LAMBDA {
        Vec sums[kCount] = {};
        for (Index t = 0; t < patch.tap_count; ++t) {
          const Vec factor = at(weight + patch.taps[t] * tap_step);
          const decltype(at) tap{at.offset + patch.tap_offsets[t], at.count};
          repeat<kCount>([&](int i) JN_LAMBDA { sums[i] += factor * tap(x[i]); });
        }
        const auto f = epilogue.begin(at, 0);
        repeat<kCount>([&](int i) JN_LAMBDA { at.set(y[i], f(sums[i])); });
      });
      repeat<kCount>([&](int i) JN_LAMBDA { epilogue.finish(y[i], channels); });
    });
  }

  __attribute__((noinline)) void add_depthwise(const Patch& patch, float* sums) const {
    const Index channels = w_.outputs;
    for_pixels<6>(patch, [&](auto count, const float** x, float** y) JN_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      for_vectors(channels, [&](auto at) JN_LAMBDA {
        Vec g[kCount];
        repeat<kCount>([&](int i) JN_LAMBDA { g[i] = at(y[i]); });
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
  const float* const x_;
  float* const y_;
  const Index groups_, depth_, width_;  // the last two are a group's inputs and outputs
  const bool is_depthwise_, is_narrow_, by_winograd_;
  const Index units_;
};

// (x, windows, weight, packed, scale, shift) -> y
void convolution(const Call& call) {
  const Array *in = call.operands, &y = call.results[0];
  Convolution(call, in[0], y, in[1]).forward(in[2], in[3], {call, in[4], in[5], y.dims[3]});
}

// (x, windows, the cotangent of y) -> the cotangent of the weight
void convolution_weight_gradient(const Call& call) {
  const Array* in = call.operands;
  Convolution(call, in[0], in[2], in[1]).weight_gradient(floats(call.results[0]));
}

}  // namespace
}  // namespace jaxnets
