// Versions 2 and 3 of the n-gram featuriser. text/_tokenizers/ngrams.py defines them, and the ids
// are part of the saved format: a change here that alters one needs a new version there.
// The search for near copies, which text/_copies.py defines, reads words in the same way.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "isa.h"

namespace {

constexpr uint64_t kFnvOffset = 0xcbf29ce484222325, kFnvPrime = 0x100000001b3;
constexpr uint64_t kMix = 0x9e3779b97f4a7c15, kEdge = 1, kNumber = 2, kCode = 3;
constexpr int kPrefixLength = 5, kLeadWords = 8, kLongestRun = 4;
enum Kind : uint32_t { kWord, kPiece, kLead, kPair, kSign, kLetters };

// `native/text.py` mirrors `Featurizer` and `Bag` in ctypes.
struct Featurizer {
  // Null, or sorted ids that end with 2**32 - 1. index[h] is the place of the first one whose high
  // bits, id >> shift, are at least h.
  const uint32_t* known;
  const int32_t* index;
  int64_t shift, version, letters;
  int64_t unknown;  // the index that any other id gets, or -1 if those are dropped
};

struct Bag {
  const float *table, *weights, *bias;
  int64_t classes;
  double unknown_weight, least_familiarity;  // as in `CautiousBag`; 0 and 1 for a plain bag
};

struct Bytes {
  uint8_t folded[256] = {};  // a word's byte in lower case; 0 for a byte outside words
  bool is_sign[256] = {};
  constexpr Bytes() {
    for (int c = 0; c < 256; ++c) {
      if (c >= 0x80 || ('0' <= c && c <= '9') || ('a' <= c && c <= 'z')) folded[c] = c;
      if ('A' <= c && c <= 'Z') folded[c] = c - 'A' + 'a';
      is_sign[c] = ' ' < c && c < 0x7f && !folded[c];
    }
  }
};
constexpr Bytes kBytes;

// hashes[n] is the hash of the last n + 1 items.
struct RollingHashes {
  uint64_t hashes[kLongestRun] = {kEdge};

  void advance(uint64_t item) {
    for (int n = kLongestRun - 1; n > 0; --n) hashes[n] = hashes[n - 1] * kMix + item;
    hashes[0] = item;
  }
};

// Writes the id of every occurrence of a feature, and returns their end.
template <int kVersion>
uint32_t* Occurrences(const uint8_t* p, const uint8_t* end, bool letters, uint32_t* ids) {
  const auto add = [&](uint64_t hash, Kind kind) {
    constexpr int kKindBits = kVersion == 2 ? 2 : 3;
    *ids++ = (hash ^ hash >> 32) * kMix >> (32 + kKindBits) << kKindBits | kind;
  };
  const auto spell = [&](const uint8_t* p, const uint8_t* end) {
    const auto digits = std::count_if(p, end, [](uint8_t c) { return c <= '9'; });
    if (digits) add(digits < end - p ? kCode : kNumber, kSign);
    RollingHashes runs;
    for (int seen = 2; p <= end; ++seen) {
      uint64_t letter = p < end ? kBytes.folded[*p] : kEdge;
      while (++p < end && (*p & 0xc0) == 0x80) letter = letter << 8 | *p;
      runs.advance(letter);
      for (int n = p > end; n < kLongestRun && n < seen; ++n) add(runs.hashes[n], kLetters);
    }
  };
  RollingHashes runs;
  // `solitary` counts consecutive words that are one character of three or more bytes, as in
  // Chinese. The start of the text counts as one.
  int64_t words = 0, solitary = 1;
  const auto advance = [&](uint64_t word, bool is_solitary) {
    solitary = is_solitary ? solitary + 1 : 0;
    runs.advance(word);
    for (int n = 1; n < kLongestRun && n < solitary; ++n) add(runs.hashes[n], kPiece);
  };
  while (p < end) {
    if (!kBytes.folded[*p]) {
      if (kVersion > 2 && kBytes.is_sign[*p]) {
        add(*p, kSign);
        if (p + 1 < end && kBytes.is_sign[p[1]]) add(*p << 8 | p[1], kSign);
      }
      ++p;
      continue;
    }
    const uint8_t* const start = p;
    uint64_t word = kFnvOffset, prefix = 0;
    int64_t length = 0;
    for (; p < end && kBytes.folded[*p]; ++p) {
      length += (*p & 0xc0) != 0x80;
      word = (word ^ kBytes.folded[*p]) * kFnvPrime;
      prefix = length <= kPrefixLength ? word : prefix;
    }
    add(word, kWord), add(prefix, kPiece);
    if (words < kLeadWords) add(prefix, kLead);
    advance(word, *start >= 0xe0 && length == 1);
    if (words++ && solitary < 2) add(runs.hashes[1], kPair);
    if (letters && length > 1) spell(start, p);
    p += p < end && *p == ' ';
  }
  if (words) advance(kEdge, true);
  return ids;
}

// Keeps each id's first occurrence and, with `repeats`, its 2nd, 4th, 8th and so on.
uint32_t* Deduplicate(uint32_t* first, const uint32_t* end, bool repeats, uint32_t* scratch) {
  uint32_t slots = 4;
  while (slots < 3 * (end - first)) slots *= 2;
  uint32_t *const keys = scratch, *const counts = scratch + slots, *kept = first;
  std::fill_n(counts, slots, 0);
  for (const uint32_t* p = first; p < end; ++p) {
    const uint32_t id = *p;
    uint32_t slot = (id >> 3 ^ id << 5) & (slots - 1);
    // One test, since a branch on each half would often be mispredicted.
    while ((counts[slot] != 0) & (keys[slot] != id)) slot = (slot + 1) & (slots - 1);
    const uint32_t before = counts[slot]++;
    keys[slot] = *kept = id;
    kept += !(repeats ? before & (before + 1) : before);
  }
  return kept;
}

// Replaces each known id by its index in `f.known`, and the others by `f.unknown`. The first pass
// prefetches, so that the cache misses overlap.
uint32_t* LookUp(const Featurizer& f, uint32_t* first, const uint32_t* end, uint32_t* scratch) {
  for (int64_t j = 0; j < end - first; ++j) {
    __builtin_prefetch(f.known + (scratch[j] = f.index[first[j] >> f.shift]));
  }
  uint32_t* kept = first;
  for (int64_t j = 0; j < end - first; ++j) {
    const uint32_t id = first[j];
    uint32_t place = scratch[j];
    place += f.known[place] < id;
    while (f.known[place] < id) ++place;
    const bool is_known = f.known[place] == id && id != UINT32_MAX;
    *kept = is_known ? place : f.unknown;
    kept += is_known | (f.unknown >= 0);
  }
  return kept;
}

// The most occurrences that a text of this many bytes can have. The scratch space is 12 times that.
int64_t MostIds(const Featurizer& f, int64_t bytes) {
  return (f.letters ? 6 : f.version > 2 ? 3 : 2) * bytes + 2 + kLeadWords;
}

// Writes a text's distinct ids, or their indices if there are known ids, and returns their end.
uint32_t* Featurize(const Featurizer& f, const uint8_t* text, const uint8_t* text_end,
                    uint32_t* values, uint32_t* scratch) {
  const auto occurrences = f.version == 2 ? Occurrences<2> : Occurrences<3>;
  uint32_t* end =
      Deduplicate(values, occurrences(text, text_end, f.letters, values), f.known, scratch);
  return f.known ? LookUp(f, values, end, scratch) : end;
}

// A word's id is a hash, and in its lowest bit whether the word is a number.
constexpr int kWordBits = 23, kShortestCode = 6, kProbes = 4, kFewestShared = 4, kMostChanged = 3;

struct WordWeights {
  int32_t of[2][256] = {};  // by whether it is a number, and by the number of texts that have it
  constexpr WordWeights() {
    for (int texts = 2; texts < 256; ++texts) of[1][texts] = (of[0][texts] = 65536 / texts) / 4;
  }
};
constexpr WordWeights kWordWeights;

int64_t FirstOfGroup(int64_t* groups, int64_t i) {
  while (groups[i] != i) i = groups[i] = groups[groups[i]];
  return i;
}

}  // namespace

// Text i is text[offsets[i]:offsets[i + 1]], in UTF-8; sizes[i] gets the number of its values.
// Indices into the known ids are padded with -1 to a whole number of chunks. `values` must hold
// MostIds + chunk for each text, and `scratch` must suffice for the longest text.
JAXNETS_EXPORT void jaxnets_ngrams(const Featurizer* f, const uint8_t* text, const int64_t* offsets,
                                   int64_t count, int64_t chunk, uint32_t* scratch,
                                   uint32_t* values, int64_t* sizes) {
  for (int64_t i = 0; i < count; ++i) {
    uint32_t* end = Featurize(*f, text + offsets[i], text + offsets[i + 1], values, scratch);
    while (f->known && (end - values) % chunk) *end++ = -1;
    sizes[i] = end - values;
    values = end;
  }
}

// Adds `count` entries to a hash table of `slots`, and returns how many ids were new to it. An
// entry is id << 32 | count, and an empty slot is 0. The table must have room for all the entries.
// An id is already a hash, so its slot is in proportion to it, and the table stays nearly sorted.
JAXNETS_EXPORT int64_t jaxnets_tally(const uint64_t* entries, int64_t count, uint64_t* table,
                                     uint64_t slots) {
  constexpr int64_t kPrefetchDistance = 32;
  const auto home = [&](int64_t i) { return (entries[i] >> 32) * slots >> 32; };
  int64_t added = 0;
  for (int64_t i = 0; i < count; ++i) {
    __builtin_prefetch(table + home(std::min(i + kPrefetchDistance, count - 1)));
    const uint64_t entry = entries[i];
    uint64_t slot = home(i);
    while ((table[slot] != 0) & ((table[slot] ^ entry) >> 32 != 0)) {
      slot = slot + 1 < slots ? slot + 1 : 0;
    }
    added += table[slot] == 0;
    table[slot] = entry + static_cast<uint32_t>(table[slot]);
  }
  return added;
}

// Writes the logits, (count, classes), of `count` texts; `offsets` is as for `jaxnets_ngrams`.
// Returns false if memory ran out.
JAXNETS_EXPORT bool jaxnets_bag_logits(const Featurizer* f, const Bag* bag, const uint8_t* text,
                                       const int64_t* offsets, int64_t count, float* logits) {
  int64_t longest = 0;
  for (int64_t i = 0; i < count; ++i) longest = std::max(longest, offsets[i + 1] - offsets[i]);
  const int64_t most = MostIds(*f, longest), classes = bag->classes;
  const std::unique_ptr<uint32_t[]> buffer(new (std::nothrow) uint32_t[13 * most]);
  if (!buffer) return false;
  uint32_t* const rows = buffer.get();
  using Four = float __attribute__((vector_size(16), aligned(4)));
  for (int64_t i = 0; i < count; ++i, logits += classes) {
    const uint32_t* end =
        Featurize(*f, text + offsets[i], text + offsets[i + 1], rows, rows + most);
    double square = 0;
    int64_t unknown = 0;
    for (const uint32_t* row = rows; row < end; ++row) {
      __builtin_prefetch(bag->table + *row * classes);
      square += bag->weights[*row] * bag->weights[*row];
      unknown += bag->weights[*row] == 0;
    }
    std::fill_n(logits, classes, 0);
    for (const uint32_t* row = rows; row < end; ++row) {
      const float *values = bag->table + *row * classes, weight = bag->weights[*row];
      int64_t c = 0;
      for (; c + 4 <= classes; c += 4) *(Four*)(logits + c) += *(const Four*)(values + c) * weight;
      for (; c < classes; ++c) logits[c] += values[c] * weight;
    }
    const float scale = square > 0 ? 1 / std::sqrt(square) : 1;
    const double whole = square + unknown * bag->unknown_weight * bag->unknown_weight;
    const double known = whole > 0 ? std::sqrt(square / whole) : 1;
    const float factor = std::max(known, bag->least_familiarity);
    for (int64_t c = 0; c < classes; ++c) logits[c] = (logits[c] * scale + bag->bias[c]) * factor;
  }
  return true;
}

// Writes each text's distinct words end to end, their number in `sizes`, and two `keys`: a hash of
// its words and signs, and one of its words other than numbers. `offsets` is as for
// `jaxnets_ngrams`. A text of n bytes has at most n / 2 + 1 words; `scratch` holds 12 times that.
JAXNETS_EXPORT void jaxnets_words(const uint8_t* text, const int64_t* offsets, int64_t count,
                                  uint32_t* scratch, uint32_t* ids, int64_t* sizes,
                                  uint64_t* keys) {
  for (int64_t i = 0; i < count; ++i) {
    uint32_t* next = ids;
    uint64_t exact = kEdge, loose = kEdge;
    for (const uint8_t *p = text + offsets[i], *end = text + offsets[i + 1]; p < end;) {
      if (!kBytes.folded[*p]) {
        if (kBytes.is_sign[*p]) exact = (exact ^ *p) * kMix;
        ++p;
        continue;
      }
      const uint8_t* const start = p;
      uint64_t word = kFnvOffset;
      int64_t digits = 0;
      for (; p < end && kBytes.folded[*p]; ++p) {
        digits += *p <= '9';
        word = (word ^ kBytes.folded[*p]) * kFnvPrime;
      }
      const bool is_number = digits && (digits == p - start || p - start >= kShortestCode);
      exact = (exact ^ word) * kMix;
      if (!is_number) loose = (loose ^ word) * kMix;
      *next++ = (word ^ word >> 32) * kMix >> (65 - kWordBits) << 1 | is_number;
      p += p < end && *p == ' ';
    }
    keys[2 * i] = exact, keys[2 * i + 1] = loose == kEdge ? exact : loose;
    ids += sizes[i] = Deduplicate(ids, next, false, scratch) - ids;
  }
}

// Merges the groups of texts that are alike. groups[i] is the first text of text i's group, and
// its words are ids[starts[i]:starts[i + 1]]. `places`, a power of two, is the size of the table
// that remembers the last text to have each probe. Returns false if memory ran out.
JAXNETS_EXPORT bool jaxnets_merge_alike(const uint32_t* ids, const int64_t* starts, int64_t count,
                                        int64_t places, int64_t* groups) try {
  std::vector<uint8_t> texts_with(1 << kWordBits), texts(starts[count]);
  for (int64_t t = 0; t < starts[count]; ++t) texts_with[ids[t]] += texts_with[ids[t]] < 255;
  for (int64_t t = 0; t < starts[count]; ++t) texts[t] = texts_with[ids[t]];

  std::vector<uint64_t> marked((1 << kWordBits) / 64);  // a bit for each word of the current text
  std::vector<int64_t> weights(count);
  std::vector<int32_t> last(places, -1);
  for (int64_t i = 0; i < count; ++i) {
    uint64_t probes[kProbes];  // the rarest pairs of neighbours, in order
    std::fill_n(probes, kProbes, UINT64_MAX);
    const int64_t size = starts[i + 1] - starts[i];
    int64_t weight = 0, unique = 0, common = 0;
    uint64_t previous = 0, previous_rank = 0;
    for (int64_t t = starts[i]; t < starts[i + 1]; ++t) {
      const uint32_t id = ids[t], is_number = id & 1;
      marked[id / 64] |= uint64_t{1} << id % 64;
      if (texts[t] == 1) {
        unique += is_number ? 1 : 4;
        continue;
      }
      weight += kWordWeights.of[is_number][texts[t]];
      const uint64_t rank = texts[t] << 4 * is_number;
      uint64_t probe = rank * previous_rank << 32 | (previous << kWordBits | id) * kMix >> 32;
      probe = common++ ? probe : UINT64_MAX, previous = id, previous_rank = rank;
      for (uint64_t& kept : probes) {
        const uint64_t lower = std::min(kept, probe);
        probe ^= kept ^ lower, kept = lower;
      }
    }
    weights[i] = weight + weight * unique / (6 * std::max<int64_t>(common, 1));

    int32_t others[kProbes];
    for (int k = 0; k < kProbes; ++k) {
      others[k] = probes[k] == UINT64_MAX ? -1 : std::exchange(last[probes[k] & (places - 1)], i);
    }
    for (const int32_t& j : others) {
      if (j < 0 || std::find(others, others + kProbes, j) != &j) continue;
      const int64_t a = FirstOfGroup(groups, i), b = FirstOfGroup(groups, j);
      if (a == b) continue;
      int64_t shared = 0, shared_weight = 0;
      for (int64_t t = starts[j]; t < starts[j + 1]; ++t) {
        const int32_t is_shared = marked[ids[t] / 64] >> ids[t] % 64 & 1;
        shared += is_shared, shared_weight += is_shared * kWordWeights.of[ids[t] & 1][texts[t]];
      }
      const int64_t changed = std::max(size, starts[j + 1] - starts[j]) - shared;
      const bool few_changed = changed <= kMostChanged && shared > kFewestShared + changed;
      const bool is_alike = few_changed || 20 * shared_weight >= 7 * (weights[i] + weights[j]);
      if (is_alike && shared >= kFewestShared) groups[std::max(a, b)] = std::min(a, b);
    }
    for (int64_t t = starts[i]; t < starts[i + 1]; ++t) marked[ids[t] / 64] = 0;
  }
  for (int64_t i = 0; i < count; ++i) groups[i] = groups[groups[i]];
  return true;
} catch (const std::bad_alloc&) {
  return false;
}
