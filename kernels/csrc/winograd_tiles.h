// The tiles of Winograd's convolution, and the search for those that hold an outlier.
//
// The transforms mix all 36 pixels of a tile, so each of its 16 outputs has a rounding error in
// proportion to the tile's peak, its largest magnitude in any channel. That swamps an output whose
// own window is far fainter, as beside a fill value of -9999, and a NaN reaches them all.
#pragma once

#include "activations.h"
#include "windows.h"

namespace jaxnets {
namespace {
namespace winograd {

constexpr int kTaps = 3, kOutputs = 4, kSide = 6;
constexpr int kPoints = kSide * kSide, kWindows = kOutputs * kOutputs;

// The greatest of magnitudes. They are compared as integers, so that a NaN exceeds all others.
struct Peak {
  static JN_INLINE Vec combine(Vec a, Vec b) {
    const Ints i = (Ints)a, j = (Ints)b;
    return (Vec)(i > j ? i : j);
  }
  static JN_INLINE void include(Vec& peak, Vec x) { peak = combine(peak, magnitude(x)); }
  // The peak of the first four lanes.
  static JN_INLINE float of_four(Vec v) {
    v = combine(v, swap_lanes<1>(v));
    return combine(v, swap_lanes<2>(v))[0];
  }
};

// Decides whether the rounding errors of a tile's peak would show in a window's result.
struct Guard {
  float ordinary;  // peaks up to this are allowed a far greater contrast

  // Returns the least peak that a window may have. That is NaN, which none reaches, from 1e30 up:
  // there the transforms or the products could overflow.
  JN_INLINE float faintest(float peak) const {
    return peak < 1e30f ? peak * (peak <= ordinary ? 1.0f / 8192 : 1.0f / 64) : kNan;
  }
};

// Behind a blank background, a layer's input is only the bias of the layer before, and is often
// thousands of times fainter than the foreground. Fill values are far larger than such foregrounds.
// A cotangent has no usual scale.
constexpr Guard kForInputs{32}, kForCotangents{0};

// Lane k of the result is the peak of the `kEach` pixels that pixel(k, i) gives, for k below 4.
template <int kEach = 1, class F>
JN_INLINE Vec four_peaks(Index channels, const F& pixel) {
  Vec peaks[4] = {};
  for_vectors(channels, [&](auto at) JN_LAMBDA {
    repeat<4 * kEach>([&](int i)
                          JN_LAMBDA { Peak::include(peaks[i % 4], at(pixel(i % 4, i / 4))); });
  });
  return combine_lanes_of_four<Peak>(peaks);
}

// Sets of a tile's outputs, with a bit for each in row-major order.
struct Exceptions {
  uint16_t blank;    // the window holds only zeros, and the tile does not
  uint16_t swamped;  // the window is not blank, and the tile's peak swamps it
};

// The 6x6 pixels that a tile reads.
struct Tile {
  const float* pixels[kPoints];
  Range rows, columns;  // of the image, counted from the tile's corner
  Index height, width;  // of its outputs that are in the image

  // Copies the nine pixels that this output reads, one after another.
  void copy_window(int output, Index channels, float* to) const {
    const float* const* corner = pixels + output / kOutputs * kSide + output % kOutputs;
    for (int tap = 0; tap < kTaps * kTaps; ++tap) {
      copy(corner[tap / kTaps * kSide + tap % kTaps], to + tap * channels, channels);
    }
  }

  // Every window holds one of the four middle pixels, so those and a rough peak clear most tiles.
  JN_INLINE Exceptions exceptions(Guard guard, float rough_peak, Index channels) const {
    const Vec middle = four_peaks(channels, [&](int k, int) JN_LAMBDA {
      return pixels[clamp(2 + k / 2, rows.begin, rows.end - 1) * kSide +
                    clamp(2 + k % 2, columns.begin, columns.end - 1)];
    });
    const float least = lesser(lesser(middle[0], middle[1]), lesser(middle[2], middle[3]));
    return least >= guard.faintest(rough_peak) ? Exceptions{} : examine_windows(guard, channels);
  }

 private:
  __attribute__((noinline)) Exceptions examine_windows(Guard guard, Index channels) const {
    Vec threes[kSide], peaks{};  // lane j of a row is the peak of its pixels j to j + 2
    for (int i = 0; i < kSide; ++i) {
      threes[i] = four_peaks<kTaps>(
          channels, [&](int j, int tap) JN_LAMBDA { return pixels[i * kSide + j + tap]; });
      peaks = Peak::combine(peaks, threes[i]);
    }
    const float faintest = guard.faintest(Peak::of_four(peaks));
    Ints blank{}, swamped{};
    for (int i = 0; i < height; ++i) {
      const Vec windows = Peak::combine(threes[i], Peak::combine(threes[i + 1], threes[i + 2]));
      blank |= (windows == 0.0f) & (1 << i * kOutputs);
      swamped |= (windows != 0.0f) & ~(windows >= faintest) & (1 << i * kOutputs);
    }
    Exceptions found{};
    for (int j = 0; j < width; ++j) found.blank |= blank[j] << j, found.swamped |= swamped[j] << j;
    return found;
  }
};

// Whether a tile's share of the weight's gradient must be summed directly. `inputs` describes its
// input, and `g` lists the 4x4 pixels of its cotangent.
JN_INLINE bool spoils_gradient(Exceptions inputs, const float* const* g, Index channels) {
  if (inputs.swamped) return true;
  const Vec quarters = four_peaks<4>(channels, [&](int k, int i) JN_LAMBDA {
    return g[(k / 2 * 2 + i / 2) * kOutputs + k % 2 * 2 + i % 2];
  });
  const float peak = Peak::of_four(quarters), faintest = kForCotangents.faintest(peak);
  for (int k = 0; k < 4; ++k) {
    if (quarters[k] != 0 && !(quarters[k] >= faintest)) return true;
  }
  if (!inputs.blank || peak == 0) return false;
  // Among zeros, an outlier shows only by a loss that leaves out every output that reads it.
  for (int i = 0; i < kWindows; ++i) {
    for (Index c = 0; !(inputs.blank >> i & 1) && c < channels; ++c) {
      if (g[i][c] != 0) return false;
    }
  }
  return true;
}

// Some channels of a batch of images, for one worker to read tiles from.
struct Pixels {
  static Index copy_floats(Index channels, bool rounds) {
    return rounds * kPoints * padded(channels);
  }

  Floats data;  // the first of those channels
  Index channels;
  const float* zeros;  // stands for the pixels that are outside an image
  float* copies;       // room for a tile that is rounded to bfloat16; null to read float32 in place
  Index copied = -2;   // the number of that tile
};

// The tiles of a batch, numbered in row-major order.
class Tiling {
 public:
  explicit Tiling(const Windows& windows)
      : w(windows),
        down_(ceil_div<Index>(w.down.outputs, kOutputs)),
        across_(ceil_div<Index>(w.across.outputs, kOutputs)) {}

  Index count() const { return w.images * down_ * across_; }

  // Returns what a tile reads. A rounded copy lasts until the next tile is read from `x`.
  JN_INLINE Tile inputs(Index number, Pixels& x) const {
    const Corner at = corner(number),
                 from{at.image, at.top - w.down.before, at.left - w.across.before};
    Tile tile;
    read<kSide>(number, from, x, w.inputs, w.down.inputs, w.across.inputs, tile.pixels);
    tile.rows = {-from.top, w.down.inputs - from.top};
    tile.columns = {-from.left, w.across.inputs - from.left};
    tile.height = lesser<Index>(kOutputs, w.down.outputs - at.top);
    tile.width = lesser<Index>(kOutputs, w.across.outputs - at.left);
    return tile;
  }

  // Lists the 4x4 pixels that a tile writes, with `outside` for those beyond the image.
  template <class T>
  void outputs(Index number, T* y, T* outside, T** pixels) const {
    list<kOutputs>(corner(number), y, w.outputs, w.down.outputs, w.across.outputs, outside, pixels);
  }

  // The same, for reading a cotangent.
  void outputs(Index number, Pixels& g, const float** pixels) const {
    read<kOutputs>(number, corner(number), g, w.outputs, w.down.outputs, w.across.outputs, pixels);
  }

  struct Corner {
    Index image, top, left;
  };

  JN_INLINE Corner corner(uint32_t tile) const {
    return {tile / across_ / down_, tile / across_ % down_ * kOutputs, tile % across_ * kOutputs};
  }

  const Windows w;

 private:
  template <int kSize>
  JN_INLINE void read(Index number, Corner at, Pixels& from, Index channels, Index height,
                      Index width, const float** pixels) const {
    if (from.copies) return read_rounded<kSize>(number, at, from, channels, height, width, pixels);
    list<kSize>(at, from.data.in_float32(), channels, height, width, from.zeros, pixels);
  }

  // The copy's columns are a ring, so that a tile keeps those that it shares with the one before.
  template <int kSize>
  __attribute__((noinline)) void read_rounded(Index number, Corner at, Pixels& from, Index channels,
                                              Index height, Index width,
                                              const float** pixels) const {
    const Index place = uint32_t(number) % across_;
    const int kept =
        std::exchange(from.copied, number) + 1 == number && place ? kSize - kOutputs : 0;
    const Pixels local = from;
    const Index stride = padded(local.channels), turn = place * kOutputs % kSize;
    local.data.visit([&](const auto* data) JN_LAMBDA {
      for (Index i = 0, row = at.top; i < kSize; ++i, ++row) {
        const auto* pixel = data + ((at.image * height + row) * width + at.left) * channels;
        const uint64_t limit = row >= 0 && row < height ? width : 0;
        for (Index j = 0, slot = turn; j < kSize;
             ++j, pixel += channels, slot = slot + 1 < kSize ? slot + 1 : 0) {
          float* const copy = local.copies + (i * kSize + slot) * stride;
          const bool is_inside = uint64_t(at.left + j) < limit;
          *pixels++ = is_inside ? copy : local.zeros;
          if (!is_inside || j < kept) continue;
          for_vectors(local.channels,
                      [=](auto at) JN_LAMBDA { store(copy + at.offset, load_rounded(at, pixel)); });
        }
      }
    });
  }

  template <int kSize, class T>
  static JN_INLINE void list(Corner at, T* data, Index channels, Index height, Index width,
                             T* outside, T** pixels) {
    for (Index i = at.top; i < at.top + kSize; ++i) {
      const Index first = (at.image * height + i) * width + at.left;
      const uint64_t limit = i >= 0 && i < height ? width : 0;
      repeat<kSize>([&](int j) JN_LAMBDA {
        *pixels++ = uint64_t(at.left + j) < limit ? data + (first + j) * channels : outside;
      });
    }
  }

  const uint32_t down_, across_;
};

}  // namespace winograd
}  // namespace
}  // namespace jaxnets
