// Version 1 of the hashed n-gram featuriser. jaxnets/text/ngrams.py defines it, and the ids are
// part of the saved format: a change here that alters one needs a new version there.
#include <cstdint>

#include "isa.h"

namespace {

constexpr uint64_t kFnvOffset = 0xcbf29ce484222325, kFnvPrime = 0x100000001b3;
constexpr uint64_t kMix = 0x9e3779b97f4a7c15;
constexpr int kPrefixLength = 5, kLeadWords = 8;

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

}  // namespace

// Text i is text[offsets[i]:offsets[i + 1]], in UTF-8. Writes its distinct ids to `ids`, padded
// with -1 to a whole number of chunks, and that number to chunks[i]. `seen` is a zeroed bit for
// each bucket, and is left so. `ids` has room for 2 * bytes + count * (chunk + 2 + kLeadWords).
JAXNETS_EXPORT void jaxnets_ngrams(const uint8_t* text, const int64_t* offsets, int64_t count,
                                   int64_t buckets, int64_t chunk, uint8_t* seen, int32_t* ids,
                                   int64_t* chunks) {
  for (int64_t i = 0; i < count; ++i) {
    int32_t* const first = ids;
    const auto emit = [&](uint64_t hash) {
      const uint32_t id = ((hash ^ hash >> 32) * kMix >> 32) * buckets >> 32;
      const uint8_t bit = 1 << id % 8;
      *ids = id;
      ids += !(seen[id / 8] & bit);
      seen[id / 8] |= bit;
    };
    uint64_t previous = 0;
    int64_t words = 0;
    for (const uint8_t *p = text + offsets[i], *end = text + offsets[i + 1]; p < end;) {
      if (!kFold.bytes[*p]) {
        ++p;
        continue;
      }
      uint64_t word = kFnvOffset, prefix = 0;
      int64_t length = 0;
      for (; p < end && kFold.bytes[*p]; ++p) {
        length += (*p & 0xc0) != 0x80;
        word = (word ^ kFold.bytes[*p]) * kFnvPrime;
        prefix = length <= kPrefixLength ? word : prefix;
      }
      emit(word);
      emit(~prefix);
      if (words < kLeadWords) emit(prefix * kMix);
      if (words++) emit(previous * kMix + word);
      previous = word;
    }
    for (const int32_t* id = first; id < ids; ++id) seen[*id / 8] = 0;
    while ((ids - first) % chunk) *ids++ = -1;
    chunks[i] = (ids - first) / chunk;
  }
}
