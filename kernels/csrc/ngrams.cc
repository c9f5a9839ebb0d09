// Version 2 of the n-gram featuriser. text/_tokenizers/ngrams.py defines it, and the ids are part
// of the saved format: a change here that alters one needs a new version there.
#include <algorithm>
#include <cstdint>

#include "isa.h"

namespace {

constexpr uint64_t kFnvOffset = 0xcbf29ce484222325, kFnvPrime = 0x100000001b3;
constexpr uint64_t kMix = 0x9e3779b97f4a7c15, kEdge = 1;
constexpr int kPrefixLength = 5, kLeadWords = 8, kLongestRun = 4;
enum Kind : uint32_t { kWord, kPiece, kLead, kPair };

// Each byte as it is hashed; 0 for a separator.
struct Folding {
  uint8_t bytes[256] = {};
  constexpr Folding() {
    for (int c = 0; c < 256; ++c) {
      if (c >= 0x80 || ('0' <= c && c <= '9') || ('a' <= c && c <= 'z')) bytes[c] = c;
      if ('A' <= c && c <= 'Z') bytes[c] = c - 'A' + 'a';
    }
  }
};
constexpr Folding kFold;

uint32_t Id(uint64_t hash, Kind kind) { return (hash ^ hash >> 32) * kMix >> 34 << 2 | kind; }

// Writes the id of every occurrence of a feature, and returns their end.
uint32_t* Occurrences(const uint8_t* p, const uint8_t* end, uint32_t* ids) {
  uint64_t runs[kLongestRun] = {kEdge};  // runs[n] is the hash of the last n + 1 words
  int64_t words = 0, solitary = 1;       // the text's edge counts
  const auto advance = [&](uint64_t word, bool is_solitary) {
    solitary = is_solitary ? solitary + 1 : 0;
    for (int n = kLongestRun - 1; n > 0; --n) runs[n] = runs[n - 1] * kMix + word;
    runs[0] = word;
    for (int n = 1; n < kLongestRun && n < solitary; ++n) *ids++ = Id(runs[n], kPiece);
  };
  while (p < end) {
    if (!kFold.bytes[*p]) {
      ++p;
      continue;
    }
    const bool wide = *p >= 0xe0;
    uint64_t word = kFnvOffset, prefix = 0;
    int64_t length = 0;
    for (; p < end && kFold.bytes[*p]; ++p) {
      length += (*p & 0xc0) != 0x80;
      word = (word ^ kFold.bytes[*p]) * kFnvPrime;
      prefix = length <= kPrefixLength ? word : prefix;
    }
    *ids++ = Id(word, kWord);
    *ids++ = Id(prefix, kPiece);
    if (words < kLeadWords) *ids++ = Id(prefix, kLead);
    advance(word, wide && length == 1);
    if (words++ && solitary < 2) *ids++ = Id(runs[1], kPair);
  }
  if (words) advance(kEdge, true);
  return ids;
}

// Keeps each id's first occurrence and, with `repeats`, its 2nd, 4th, 8th and so on.
uint32_t* Thin(uint32_t* first, const uint32_t* end, bool repeats, uint32_t* scratch) {
  uint32_t slots = 4;
  while (slots < 3 * (end - first)) slots *= 2;
  uint32_t *const keys = scratch, *const counts = scratch + slots, *kept = first;
  std::fill_n(counts, slots, 0);
  for (const uint32_t* p = first; p < end; ++p) {
    const uint32_t id = *p;
    uint32_t slot = (id >> 2 ^ id << 5) & (slots - 1);
    while (counts[slot] && keys[slot] != id) slot = (slot + 1) & (slots - 1);
    const uint32_t before = counts[slot]++;
    keys[slot] = *kept = id;
    kept += !(repeats ? before & (before + 1) : before);
  }
  return kept;
}

}  // namespace

// Text i is text[offsets[i]:offsets[i + 1]], in UTF-8; sizes[i] gets the number of its values.
//
// Without `known`, the values are a text's distinct ids. Otherwise they are places in `known`,
// which is sorted, padded with -1 to a whole number of chunks. index[h] is the place of the first
// id whose high bits, id >> shift, are at least h, and `known` ends with 2**32 - 1.
//
// With n = 2 * bytes + 2 + kLeadWords for a text, `values` has room for each text's n + chunk, and
// `scratch` for 12 times the largest n.
JAXNETS_EXPORT void jaxnets_ngrams(const uint8_t* text, const int64_t* offsets, int64_t count,
                                   const uint32_t* known, const int32_t* index, int64_t shift,
                                   int64_t chunk, uint32_t* scratch, uint32_t* values,
                                   int64_t* sizes) {
  for (int64_t i = 0; i < count; ++i) {
    uint32_t* end = Occurrences(text + offsets[i], text + offsets[i + 1], values);
    end = Thin(values, end, known != nullptr, scratch);
    if (known) {
      // In two passes, so that the reads of each overlap.
      for (int64_t j = 0; j < end - values; ++j) {
        __builtin_prefetch(known + (scratch[j] = index[values[j] >> shift]));
      }
      uint32_t* kept = values;
      for (int64_t j = 0; j < end - values; ++j) {
        const uint32_t id = values[j];
        uint32_t place = scratch[j];
        place += known[place] < id;
        while (known[place] < id) ++place;
        *kept = place;
        kept += known[place] == id && id != UINT32_MAX;
      }
      for (end = kept; (end - values) % chunk;) *end++ = -1;
    }
    sizes[i] = end - values;
    values = end;
  }
}
