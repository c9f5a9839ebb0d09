// Products whose operands are rounded to bfloat16, and whose sums are float32.
//
// They run in the tiles of `gemm.h`, on 32-bit words. With the dot product of bfloat16 (`kPairs`),
// a word holds two values that follow each other along the depth, so a tile takes half the steps
// and reads half the bytes. Without it, a word is one rounded float32. The operands are rounded a
// block at a time, in cache, from arrays of either dtype.
#pragma once

#include "gemm.h"

namespace jaxnets {
namespace {

// Like `ListedRows`, for `Floats`. Null `numbers` stand for 0, 1, 2 and so on.
struct AnyRows {
  AnyRows(Floats data, Index stride, const Index* numbers = nullptr)
      : data(data), stride(stride), numbers(numbers) {}
  template <class T>
  AnyRows(RowsOf<T> rows) : AnyRows(rows.data, rows.stride) {}

  Index start(Index row) const { return (numbers ? numbers[row] : row) * stride; }
  Floats operator[](Index row) const { return data + start(row); }
  AnyRows from(Index row) const {
    return numbers ? AnyRows{data, stride, numbers + row} : AnyRows{(*this)[row], stride};
  }
  AnyRows from_column(Index column) const { return {data + column, stride, numbers}; }

  Floats data;
  Index stride;
  const Index* numbers;
};

template <class At>
JN_INLINE Vec load_rounded(At at, const float* p) {
  return round_to_bfloat16(at(p));
}
template <class At>
JN_INLINE Vec load_rounded(At at, const Bfloat16* p) {
  return at(p);
}

// The words that hold this many values along the depth.
template <bool kPaired = kPairs>
constexpr Index count_words(Index values) {
  return kPaired ? ceil_div<Index>(values, 2) : values;
}

// The words of two vectors of rounded values.
JN_INLINE Vec paired(Vec first, Vec second) { return (Vec)((Bits)first >> 16 | (Bits)second); }

// Writes `count` consecutive values along the depth as words. An odd one is paired with 0.
template <bool kPaired = kPairs>
JN_INLINE void round_along(Floats values, Index count, float* words) {
  values.visit([=](const auto* from) JN_LAMBDA {
    const auto ahead = [=](auto at) JN_LAMBDA { __builtin_prefetch(from + at.offset + 512); };
    if constexpr (kPaired) {
      auto* const to = reinterpret_cast<Bfloat16*>(words);
      for_vectors(count, [=](auto at) JN_LAMBDA { ahead(at), at.set(to, at(from)); });
      if (count % 2) std::memset(to + count, 0, sizeof *to);
    } else {
      for_vectors(count,
                  [=](auto at) JN_LAMBDA { ahead(at), at.set(words, load_rounded(at, from)); });
    }
  });
}

// Rows that follow each other along the depth, seen as lines of words: one row to a line, or two.
template <bool kPaired, class T>
struct RoundedLines {
  struct Line {
    const T *first, *second;  // a last row that is alone has no second

    template <class At>
    friend JN_INLINE Vec vector_of(Line line, At at) {
      const Vec word = load_rounded(at, line.first);
      return kPaired ? paired(word, line.second ? load_rounded(at, line.second) : Vec{}) : word;
    }
  };

  JN_INLINE Line operator[](Index line) const {
    const T* const data = static_cast<const T*>(rows.data.data);
    const Index k = line << kPaired;
    return {data + rows.start(k), kPaired && k + 1 < count ? data + rows.start(k + 1) : nullptr};
  }

  AnyRows rows;
  Index count;
};

// Calls f(lines, their count) with the `RoundedLines` of the first `count` rows.
template <bool kPaired = kPairs, class F>
JN_INLINE void with_lines(AnyRows rows, Index count, const F& f) {
  rows.data.visit([&](const auto* data) JN_LAMBDA {
    using T = std::decay_t<decltype(*data)>;
    f(RoundedLines<kPaired, T>{rows, count}, count_words<kPaired>(count));
  });
}

// Up to `Matrix::kBlockRows` rounded rows, as the left operand of a `Bfloat16Matrix`.
struct RoundedRows {
  static Index stride(Index depth) { return padded(count_words(depth)); }

  RoundedRows(Index depth, float* storage) : storage(storage), depth(depth) {}

  __attribute__((noinline)) void fill(AnyRows from, Index rows) const {
    for (Index r = 0; r < rows; ++r) round_along(from[r], depth, storage + r * stride(depth));
  }

  ListedRows<const float> words() const { return {storage, stride(depth), kInOrder.numbers}; }

  float* const storage;
  const Index depth;
};

// Weights that are packed as `format::Bfloat16`, whose words are pairs already.
class Bfloat16Matrix {
 public:
  // `bias` is padded to whole vectors.
  Bfloat16Matrix(Index depth, Index width, float* storage, const float* bias)
      : matrix_(Inner(count_words(depth), width, storage).with_bias(bias)) {}

  // out = a @ this + bias
  void multiply_block(RoundedRows a, Index rows, ListedRows<float> out) const {
    matrix_.multiply_block(a.words(), rows, out);
  }

 private:
  using Inner = MatrixOf<std::conditional_t<kPairs, format::Pairs, format::Bfloat16>>;
  const Inner matrix_;
};

// A right operand that a kernel packs for itself, `depth` by `width`. Unless it `rounds`, it is a
// `Matrix` with no bias, and takes only float32.
template <bool kPaired>
class RoundingMatrixOf {
 public:
  using Words = MatrixOf<std::conditional_t<kPaired, format::Pairs, format::Float32>>;

  RoundingMatrixOf() = default;
  RoundingMatrixOf(Index depth, Words words, bool rounds)
      : depth(depth), width(words.width), words(words), rounds_(rounds) {}
  RoundingMatrixOf(Index depth, Index width, float* storage, bool rounds)
      : RoundingMatrixOf(depth, Words(words_in(depth), width, storage), rounds) {}

  static Index floats(Index depth, Index width) { return Words::floats(words_in(depth), width); }

  // A view of the first rows. The row after an odd count may be multiplied by 0.
  RoundingMatrixOf first_rows(Index count) const {
    return {count, words.rows(0, words_in(count)), rounds_};
  }

  void clear_row(Index k) const {
    const uint32_t kept = !kPaired ? 0 : k % 2 ? 0xffff : 0xffff0000;
    for (Index j = 0; j < width; j += kLanes) {
      float* const line = words.element(k / kPerWord, j);
      store(line, (Vec)((Bits)load(line) & kept));
    }
  }

  __attribute__((noinline)) void pack(AnyRows rows) const {
    const auto place = [local = words](Index k, Index j) JN_LAMBDA { return local.element(k, j); };
    if (rounds()) return round_across(rows, depth, width, place);
    for (Index k = 0; k < depth; ++k) {
      const float* const row = rows[k].in_float32();
      for_vectors(width, [&](auto at) JN_LAMBDA { store(place(k, at.offset), at(row)); });
    }
  }

  // Packs the transpose of `width` consecutive rows.
  __attribute__((noinline)) void pack_transposed(AnyRows rows) const {
    if (!rounds()) return words.pack_transposed({rows.data.in_float32(), rows.stride});
    if constexpr (!kPaired) {
      return with_lines<false>(rows, width, [local = words](auto lines, Index count) JN_LAMBDA {
        transpose_rows(lines, count, local.depth,
                       [=](Index k, Index j) JN_LAMBDA { return local.element(k, j); });
      });
    }
    // Pairs are made first, which leaves half as much to transpose.
    alignas(64) float storage[kLanes * padded(kBlockWords)];
    for_depths([&](Index k, Index count, const Words local) {
      const RowsOf<float> held{storage, padded(local.depth)};
      for (Index column = 0; column < width; column += kLanes) {
        const Index some = lesser<Index>(kLanes, width - column);
        for (Index j = 0; j < some; ++j) round_along<kPaired>(rows[column + j] + k, count, held[j]);
        transpose_rows(held, some, local.depth,
                       [&](Index i, Index) JN_LAMBDA { return local.element(i, column); });
      }
    });
  }

  // Like `Matrix::multiply`.
  __attribute__((noinline)) void multiply(AnyRows a, Index rows, RowsOf<float> out, Index begin,
                                          Index end, bool adding = false) const {
    if (!rounds()) {
      return words.multiply(RowsOf<const float>{a.data.in_float32(), a.stride}, rows, out, begin,
                            end, adding);
    }
    alignas(64) float storage[kBlockRows * padded(kBlockWords)];
    for_blocks(rows, [&](Index k, Index count, const Words& block, Range own) {
      const RowsOf<float> held{storage, padded(block.depth)};
      for (Index r = 0; r < own.size(); ++r) {
        round_along<kPaired>(a[own.begin + r] + k, count, held[r]);
      }
      block.multiply(RowsOf<const float>(held), own.size(), out.from(own.begin), begin, end,
                     adding || k);
    });
  }

  // The same, where the left operand is the transpose of `a`, which is `depth` by `rows`.
  __attribute__((noinline)) void multiply_transposed(AnyRows a, Index rows, RowsOf<float> out,
                                                     Index begin, Index end, bool adding) const {
    if (!rounds()) {
      return words.multiply(ColumnsOf{a.data.in_float32(), a.stride}, rows, out, begin, end,
                            adding);
    }
    alignas(64) float held[kBlockWords][kBlockRows];
    for_blocks(rows, [&](Index k, Index count, const Words& block, Range own) {
      round_across(a.from(k).from_column(own.begin), count, own.size(),
                   [&](Index line, Index r) JN_LAMBDA { return held[line] + r; });
      block.multiply(ColumnsOf{held[0], kBlockRows}, own.size(), out.from(own.begin), begin, end,
                     adding || k);
    });
  }

  Index whole_width() const { return words.whole_width(); }

  Index depth, width;
  Words words;

 private:
  static constexpr Index kPerWord = 1 + kPaired;
  static constexpr Index kBlockRows = 48, kBlockWords = 256;  // of a left operand: 48 KB

  static constexpr Index words_in(Index values) { return count_words<kPaired>(values); }
  bool rounds() const { return kPairs || rounds_; }

  // Calls f(first row, count, their words) for parts of the depth. An empty depth is one part.
  template <class F>
  JN_INLINE void for_depths(const F& f) const {
    const Index parts = greater<Index>(1, ceil_div(words.depth, kBlockWords));
    for (Index part = 0; part < parts; ++part) {
      const Range own = Range{0, words.depth}.part(part, parts);
      const Index k = own.begin * kPerWord;
      f(k, lesser(depth - k, own.size() * kPerWord), words.rows(own.begin, own.size()));
    }
  }

  // The same, with a range of the left operand's rows as a fourth argument.
  template <class F>
  JN_INLINE void for_blocks(Index rows, const F& f) const {
    for_depths([&](Index k, Index count, const Words& block) JN_LAMBDA {
      for (Index row = 0; row < rows; row += kBlockRows) {
        f(k, count, block, Range{row, lesser(rows, row + kBlockRows)});
      }
    });
  }

  // Rounds `count` rows that follow each other along the depth, and stores whole vectors of words:
  // the one that begins with this column of this line goes to the address place(line, column).
  template <class F>
  static JN_INLINE void round_across(const AnyRows rows, Index count, Index width, const F& place) {
    with_lines<kPaired>(rows, count, [&](auto lines, Index line_count) JN_LAMBDA {
      for (Index k = 0; k < line_count; ++k) {
        const auto line = lines[k];
        for_vectors(width,
                    [&](auto at) JN_LAMBDA { store(place(k, at.offset), vector_of(line, at)); });
      }
    });
  }

  bool rounds_;
};

using RoundingMatrix = RoundingMatrixOf<kPairs>;

}  // namespace
}  // namespace jaxnets
