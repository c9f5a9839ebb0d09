// Where the windows of a convolution or a pooling lie. Images are (batch, height, width, channels),
// and a sequence is an image one pixel wide.
#pragma once

#include "gemm_bfloat16.h"

namespace jaxnets {
namespace {

// Rounds up, also below zero.
constexpr Index ceil_signed(Index a, Index b) { return a > 0 ? ceil_div(a, b) : a / b; }

// One axis of the windows, like `Window` in `ops/windows.py`. Either its stride or its spread is 1.
//
// A transposed convolution sets its inputs `spread` apart, with zeros between. To skip those, the
// outputs are taken in phases: output `step * spread + phase` has only the taps of that phase, and
// each of them reads input `step * stride + shift(tap)`.
//
// A convolution that is not transposed may pool each `pool` outputs into one result.
struct Axis {
  Index inputs, outputs, taps, stride, dilation, spread, before, pool;

  Index phase(Index tap) const { return shift(tap) * spread - (tap * dilation - before); }
  Index shift(Index tap) const { return in_steps(tap * dilation - before); }
  Index steps(Index phase = 0) const { return in_steps(outputs - phase); }
  Index in_steps(Index count) const { return spread == 1 ? count : ceil_signed(count, spread); }
  // The inputs that these steps read, padding included.
  Range reach(Range steps) const {
    return {steps.begin * stride + shift(0), (steps.end - 1) * stride + shift(taps - 1) + 1};
  }
  bool holds(Range range) const { return range.begin >= 0 && range.end <= inputs; }
  Range inside(Range range) const {
    return {clamp(range.begin, 0, inputs), clamp(range.end, 0, inputs)};
  }
};

struct Windows {
  // `settings` is int32 (2, 6): for each axis, the last six fields of `Axis`.
  Windows(const Array& x, const Array& y, const Array& settings)
      : images(x.dims[0]), inputs(x.dims[3]), outputs(y.dims[3]) {
    for (int d = 0; d < 2; ++d) {
      const int32_t* s = static_cast<const int32_t*>(settings.data) + 6 * d;
      (d ? across : down) = {x.dims[d + 1], y.dims[d + 1] * s[5], s[0], s[1], s[2], s[3], s[4],
                             s[5]};
    }
  }

  bool is_sequence() const {
    return across.inputs * across.outputs * across.taps == 1 && across.before == 0 &&
           across.spread == 1;
  }
  Index taps() const { return down.taps * across.taps; }
  Index pixels() const { return images * down.outputs * across.outputs; }
  Index input_pixel(Index image, Index row, Index column) const {
    return (image * down.inputs + row) * across.inputs + column;
  }
  Index output_pixel(Index image, Index row, Index column) const {
    return (image * down.outputs + row) * across.outputs + column;
  }
  // The index in the result of the pooling window whose first output this is.
  Index result_pixel(Index image, Index row, Index column) const {
    const Index result_row = (image * down.outputs + row) / down.pool;
    return (result_row * across.outputs + column) / across.pool;
  }

  Index images, inputs, outputs;  // the last two are channels
  Axis down, across;
};

// Cuts a batch into patches of about `pixels` steps: a few whole images, or a band of one image.
// No pooling window is cut.
class Patches {
 public:
  Patches(const Windows& windows, Index pixels)
      : pool_(windows.down.pool),
        images_{0, windows.images},
        rows_{0, windows.down.steps() / pool_} {
    const Index rows = ceil_div(pixels, windows.across.steps() * pool_);
    bands_ = ceil_div(rows_.end, rows);
    stacks_ = ceil_div(images_.end, greater<Index>(1, rows / rows_.end));
  }

  Index count() const { return stacks_ * bands_; }
  Range images(Index patch) const { return images_.part(patch / bands_, stacks_); }
  Range steps(Index patch) const {
    const Range rows = rows_.part(patch % bands_, bands_);
    return {rows.begin * pool_, rows.end * pool_};
  }
  Index most_images() const { return ceil_div(images_.end, stacks_); }
  Index most_steps() const { return ceil_div(rows_.end, bands_) * pool_; }

 private:
  Index pool_;
  Range images_, rows_;
  Index stacks_, bands_;
};

// One worker's view of a patch, in which every tap of every pixel can be read without a check. It
// is the input itself unless the patch touches the padding or is rounded; then it is a padded copy.
class Patch {
 public:
  // What `data` holds: float32, values that are rounded to bfloat16, or each group's pairs of them.
  enum Form { kExact, kRounded, kPaired };

  Patch(const Call& call, const Windows& windows, const Patches& patches, Floats x, Form form,
        Index groups)
      : group_floats(form == kPaired ? count_words<true>(windows.inputs / groups)
                                     : windows.inputs / groups),
        w_(windows),
        patches_(patches),
        x_(x),
        form_(form),
        groups_(groups),
        pixel_floats_(groups * group_floats),
        columns_(w_.across.reach({0, w_.across.steps()})) {
    if (w_.across.holds(columns_)) columns_ = {0, w_.across.inputs};
    const Index images = patches.most_images(), steps = patches.most_steps();
    tap_rows_ = scratch_indices(call, w_.down.taps);
    const bool copies = !is_in_place({0, w_.down.steps()});
    copy_ = call.scratch(copies ? images * lay_out_rows(steps) * row_floats() : 0);
    sources = scratch_indices(call, images * steps * w_.across.steps());
    targets = scratch_indices(call, images * steps * w_.across.steps());
    taps = scratch_indices(call, w_.taps());
    tap_offsets = scratch_indices(call, w_.taps());
  }

  // Calls f() for each phase of this patch that has pixels, with the public fields set.
  template <class F>
  void for_phases(Index patch, const F& f) {
    if (patch != patch_) open(patch);
    for (Index down = 0; down < w_.down.spread; ++down) {
      for (Index across = 0; across < w_.across.spread; ++across) {
        if (list(down, across)) f();
      }
    }
  }

  // Tap t of pixel p begins at data[sources[p] + tap_offsets[t]]. taps[t] is that tap's index in
  // the window. The pixels of a pooling window are listed together, and pooling window q, or else
  // pixel q, has the index first_target + targets[q] in the result.
  const float* data;
  Index *sources, *targets, *taps, *tap_offsets;
  Index first_target, pixel_count, tap_count;
  const Index group_floats;  // in a pixel of `data`

 private:
  Index row_floats() const { return columns_.size() * pixel_floats_; }
  Index rows_of_a_tap(Index steps) const { return (steps - 1) * w_.down.stride + 1; }

  bool is_in_place(Range steps) const {
    return form_ == kExact && w_.across.holds(columns_) && w_.down.holds(w_.down.reach(steps));
  }

  // Sets `tap_rows_`, and returns the height of an image's copy. The copy omits the rows that a
  // wide dilation skips.
  Index lay_out_rows(Index steps) {
    tap_rows_[0] = 0;
    for (Index t = 1; t < w_.down.taps; ++t) {
      const Index distance = w_.down.shift(t) - w_.down.shift(t - 1);
      tap_rows_[t] = tap_rows_[t - 1] + lesser(distance, rows_of_a_tap(steps));
    }
    return tap_rows_[w_.down.taps - 1] + rows_of_a_tap(steps);
  }

  __attribute__((noinline)) void open(Index patch) {
    patch_ = patch, images_ = patches_.images(patch), steps_ = patches_.steps(patch);
    const Index top = steps_.begin * w_.down.stride;
    if (is_in_place(steps_)) {
      data = x_.in_float32() + w_.input_pixel(images_.begin, 0, 0) * w_.inputs;
      height_ = w_.down.inputs;
      for (Index t = 0; t < w_.down.taps; ++t) tap_rows_[t] = top + w_.down.shift(t);
      return;
    }
    data = copy_, height_ = lay_out_rows(steps_.size());
    float* to = copy_;
    for (Index image = images_.begin; image < images_.end; ++image) {
      for (Index t = 0; t < w_.down.taps; ++t) {
        const Index rows = (t + 1 < w_.down.taps ? tap_rows_[t + 1] : height_) - tap_rows_[t];
        const Index first = top + w_.down.shift(t);
        to = copy_rows(image, {first, first + rows}, to);
      }
    }
  }

  // Copies these rows to `to`, with zeros for the padding. Returns the end of the copy.
  float* copy_rows(Index image, Range rows, float* to) const {
    const Range down = w_.down.inside(rows), across = w_.across.inside(columns_);
    const Index pitch = row_floats(), length = across.size() * pixel_floats_;
    float* const end = to + rows.size() * pitch;
    float* const first =
        to + (down.begin - rows.begin) * pitch + (across.begin - columns_.begin) * pixel_floats_;
    const bool is_one_run = length == pitch && across.size() == w_.across.inputs;
    const Index runs = length && down.size() ? is_one_run ? 1 : down.size() : 0;
    for (Index r = 0; r < runs; ++r) {
      const Index pixels = (is_one_run ? down.size() : 1) * across.size();
      fill(to, first + r * pitch - to, 0);
      to = first + r * pitch;
      copy_pixels(x_ + w_.input_pixel(image, down.begin + r, across.begin) * w_.inputs, pixels, to);
      to += pixels * pixel_floats_;
    }
    fill(to, end - to, 0);
    return end;
  }

  JN_INLINE void copy_pixels(Floats from, Index pixels, float* to) const {
    const Index count = pixels * w_.inputs;
    if (form_ == kExact) {
      for_vectors(count, [=](auto at) JN_LAMBDA { at.set(to, at.streaming(from.in_float32())); });
    } else if (!kPairs || form_ == kRounded) {
      round_along<false>(from, count, to);
    } else {
      // A group with an odd number of channels ends in half a pair.
      const Index run = 2 * pixel_floats_ == w_.inputs ? count : w_.inputs / groups_;
      for (Index i = 0; i < count; i += run, to += group_floats) round_along(from + i, run, to);
    }
  }

  // Fills the public tables for one phase. Returns false if it has no pixels in this patch.
  __attribute__((noinline)) bool list(Index down, Index across) {
    tap_count = 0;
    for (Index i = 0; i < w_.down.taps; ++i) {
      if (w_.down.phase(i) != down) continue;
      for (Index j = 0; j < w_.across.taps; ++j) {
        if (w_.across.phase(j) != across) continue;
        taps[tap_count] = i * w_.across.taps + j;
        tap_offsets[tap_count++] =
            tap_rows_[i] * row_floats() + (w_.across.shift(j) - columns_.begin) * pixel_floats_;
      }
    }
    first_target = w_.result_pixel(images_.begin, steps_.begin * w_.down.spread + down, across);
    const Extent extent{images_.size(), height_,
                        lesser(steps_.end, w_.down.steps(down)) - steps_.begin,
                        w_.across.steps(across)};
    if (std::memcmp(&extent, &listed_, sizeof extent)) list_pixels(listed_ = extent);
    return pixel_count;
  }

  // All that the tables of pixels depend on. Most patches share them.
  struct Extent {
    Index images, height, rows, columns;
  };

  void list_pixels(Extent extent) {
    const Axis down = w_.down, across = w_.across;
    const Index source_step = across.stride * pixel_floats_,
                source_row = down.stride * row_floats();
    Index *source = sources, *target = targets;
    for (Index image = 0; image < extent.images; ++image) {
      for (Index r = 0; r < extent.rows; r += down.pool) {
        const Index from = image * extent.height * row_floats() + r * source_row;
        Index to = w_.result_pixel(image, r * down.spread, 0);
        for (Index c = 0; c < extent.columns; c += across.pool, to += across.spread) {
          *target++ = to;
          for (Index i = 0; i < down.pool; ++i) {
            for (Index j = c; j < c + across.pool; ++j) {
              *source++ = from + i * source_row + j * source_step;
            }
          }
        }
      }
    }
    pixel_count = source - sources;
  }

  const Windows w_;
  const Patches patches_;
  const Floats x_;
  const Form form_;
  const Index groups_, pixel_floats_;
  Range columns_, images_, steps_;
  Index patch_ = -1, height_;
  Extent listed_{};
  Index* tap_rows_;  // where in an image of `data` each row of taps begins
  float* copy_;
};

}  // namespace
}  // namespace jaxnets
