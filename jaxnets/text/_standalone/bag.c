/* Written by jaxnets. A linear model on n-grams, in C99 with no dependency.
 *
 *   $declaration;
 *   extern const int ${name}_class_count;
 *   extern const char *const ${name}_classes[];
 *
 * The function writes a number for each class, and returns the index of the highest. It returns -1
 * if memory ran out, which only a long text needs. Any bytes are safe, and those that are not UTF-8
 * count as U+FFFD. It keeps no state, so any number of threads may call it.
 */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

$constants
#define FIRST_ROOM 512u /* features that fit on the stack */
#define BATCH 256u /* features at a time: the loads of a short loop overlap */
enum { WORD, PIECE, LEAD, PAIR, SIGN, LETTERS };

/* Strings compile far sooner than numbers. These fill their rows, and leave no room for a NUL. */
#if __GNUC__ >= 15 || __clang_major__ >= 21
#pragma GCC diagnostic ignored "-Wunterminated-string-initialization"
#endif
static const unsigned char pages[PAGE_COUNT][PAGE];

static inline const unsigned char *at(size_t offset) {
  return (const unsigned char *)&pages + offset;
}

static inline uint32_t word_at(size_t offset) {
  const unsigned char *const p = at(offset);
  return p[0] | (uint32_t)p[1] << 8 | (uint32_t)p[2] << 16 | (uint32_t)p[3] << 24;
}

static inline double float_at(size_t offset) {
  const uint32_t bits = word_at(offset);
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* The distinct features, with a hash table of their places plus 1, which has two slots for each
 * that there is room for. For a pair, a count has a bit for each text that has the feature. */
typedef struct {
  uint32_t *ids, *counts, *slots, room, used, side, waiting;
  uint32_t batch[BATCH], first[4 * FIRST_ROOM];
  int failed;
} Features;

static void use_memory(Features *f, uint32_t *memory, uint32_t room) {
  f->ids = memory, f->counts = memory + room, f->slots = memory + 2 * room, f->room = room;
}

static inline uint32_t *slot_of(const Features *f, uint32_t id) {
  const uint32_t last = 2 * f->room - 1;
  uint32_t i = (id >> 3 ^ id << 5) & last;
  /* One test, since a branch on each half would often be mispredicted. */
  while ((f->slots[i] != 0) & (f->ids[f->slots[i] - (f->slots[i] != 0)] != id)) i = (i + 1) & last;
  return f->slots + i;
}

static int grow(Features *f) {
  uint32_t *const old = f->ids, *const memory = (uint32_t *)calloc(16 * (size_t)f->room, 4), i;
  if (!memory) return 0;
  memcpy(memory, f->ids, 4 * (size_t)f->used);
  memcpy(memory + 4 * f->room, f->counts, 4 * (size_t)f->used);
  use_memory(f, memory, 4 * f->room);
  for (i = 0; i < f->used; ++i) *slot_of(f, f->ids[i]) = i + 1;
  if (old != f->first) free(old);
  return 1;
}

static void file_batch(Features *f) {
  const uint32_t waiting = f->waiting, side = f->side;
  uint32_t used = f->used, i;
  f->waiting = 0;
  if (f->failed || (f->failed = used + waiting > f->room && !grow(f))) return;
  for (i = 0; i < waiting; ++i) {
    uint32_t *const slot = slot_of(f, f->batch[i]), is_new = !*slot, place;
    used += is_new;
    place = (*slot += is_new * used) - 1;
    f->ids[place] = f->batch[i];
    f->counts[place] = READS_PAIRS ? f->counts[place] | side : f->counts[place] + 1;
  }
  f->used = used;
}

static inline uint32_t id_of(uint64_t hash, uint32_t kind) {
  return (uint32_t)((hash ^ hash >> 32) * MIX >> (32 + KIND_BITS)) << KIND_BITS | kind;
}

static inline void add(Features *f, uint64_t hash, uint32_t kind) {
  f->batch[f->waiting] = id_of(hash, kind);
  if (++f->waiting == BATCH) file_batch(f);
}

/* What is known of a text so far. runs[n] is the hash of the last n + 1 words, or letters. */
typedef struct {
  Features *features;
  uint64_t word, prefix, first_letter, word_runs[LONGEST_RUN], letter_runs[LONGEST_RUN];
  uint32_t length, digits, words, solitary, sign, previous;
} Reader;

static inline void extend(uint64_t *runs, uint64_t item) {
  unsigned n;
  for (n = LONGEST_RUN - 1; n > 0; --n) runs[n] = runs[n - 1] * MIX + item;
  runs[0] = item;
}

/* Adds the runs of letters that end at a word's letter number `place`, or at its end. */
static void spell(Reader *r, uint64_t letter, uint32_t place) {
  unsigned n;
  extend(r->letter_runs, letter);
  for (n = letter == EDGE; n < LONGEST_RUN && n <= place; ++n) {
    add(r->features, r->letter_runs[n], LETTERS);
  }
}

/* Words of one character, as in Chinese, are solitary, and form runs longer than a pair. */
static inline void advance(Reader *r, uint64_t word, int is_solitary) {
  unsigned n;
  r->solitary = is_solitary ? r->solitary + 1 : 0;
  extend(r->word_runs, word);
  for (n = 1; n < LONGEST_RUN && n < r->solitary; ++n) add(r->features, r->word_runs[n], PIECE);
}

static void end_word(Reader *r) {
  if (!r->length) return;
  add(r->features, r->word, WORD);
  add(r->features, r->prefix, PIECE);
  if (r->words < LEAD_WORDS) add(r->features, r->prefix, LEAD);
  advance(r, r->word, r->length == 1 && r->first_letter > 0xffff);
  if (r->words++ && r->solitary < 2) add(r->features, r->word_runs[1], PAIR);
  if (READS_LETTERS && r->length > 1) {
    if (r->digits) add(r->features, r->digits < r->length ? CODE : NUMBER, SIGN);
    spell(r, EDGE, r->length + 1);
  }
  r->length = r->digits = 0;
}

/* Takes a folded character. A letter's value is its UTF-8, as a big-endian number. */
static void take(Reader *r, uint32_t c) {
  const uint32_t previous = r->previous, sign = r->sign;
  uint64_t letter = c;
  r->previous = c, r->sign = 0;
  if (VERSION > 2 && c == 0x307 && previous == 'i') return;
  if (c < 0x80 && c - 'a' >= 26 && c - '0' >= 10) {
    end_word(r);
    if (VERSION > 2 && c > ' ' && c < 0x7f) {
      add(r->features, r->sign = c, SIGN);
      if (sign) add(r->features, sign << 8 | c, SIGN);
    }
    return;
  }
  if (!r->length) r->word = FNV_OFFSET;
  if (c < 0x80) {
    r->word = (r->word ^ c) * FNV_PRIME;
  } else {
    const int later = c < 0x800 ? 1 : c < 0x10000 ? 2 : 3;
    int n;
    for (letter = 0, n = later; n >= 0; --n) {
      const uint32_t byte = (n == later ? 0xff80u >> later & 0xff : 0x80) | (c >> 6 * n & 0x3f);
      r->word = (r->word ^ byte) * FNV_PRIME, letter = letter << 8 | byte;
    }
  }
  if (++r->length <= PREFIX_LENGTH) r->prefix = r->word;
  if (r->length == 1) r->first_letter = letter;
  if (READS_LETTERS) {
    r->digits += c <= '9';
    if (r->length == 2) r->letter_runs[0] = EDGE, spell(r, r->first_letter, 1);
    if (r->length >= 2) spell(r, letter, r->length);
  }
}

static void fold(Reader *r, uint32_t c) {
  size_t low = 0, high = RUN_COUNT, run, i;
  while (high - low > 1) {
    const size_t middle = (low + high) / 2;
    *(word_at(RUNS_AT + 8 * middle) <= c ? &low : &high) = middle;
  }
  run = RUNS_AT + 8 * low;
  for (i = word_at(run + 4); i < word_at(run + 12); ++i) {
    const uint32_t letter = word_at(LETTERS_AT + 4 * i);
    take(r, letter & RISES ? letter - RISES + c - word_at(run) : letter);
  }
}

/* Decodes the character at text[*i], which is not ASCII, and moves *i past it. */
static uint32_t decode(const unsigned char *text, size_t bytes, size_t *i) {
  const unsigned first = text[(*i)++];
  int later = first < 0xc2 || first > 0xf4 ? 0 : first < 0xe0 ? 1 : first < 0xf0 ? 2 : 3;
  /* These bounds on the second byte exclude surrogates, and forms that are too long or high. */
  unsigned low = first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80;
  unsigned high = first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf;
  uint32_t c = later ? first & (0x3fu >> later) : 0xfffd;
  for (; later; --later, low = 0x80, high = 0xbf) {
    if (*i == bytes || text[*i] < low || text[*i] > high) return 0xfffd;
    c = c << 6 | (text[(*i)++] & 0x3f);
  }
  return c;
}

/* ASCII's letters in lower case, and its digits; 0 for any other byte. */
static const unsigned char in_words[256] =
$in_words;

/* Takes a whole word of ASCII at once, if a separator of ASCII ends it, and returns its length. */
static size_t take_word(Reader *r, const unsigned char *text, size_t most) {
  uint64_t word = FNV_OFFSET, prefix = 0;
  size_t n;
  for (n = 0; n < most && in_words[text[n]]; ++n) {
    word = (word ^ in_words[text[n]]) * FNV_PRIME;
    prefix = n < PREFIX_LENGTH ? word : prefix;
  }
  if (!n || n == most || text[n] >= 0x80) return 0;
  r->word = word, r->prefix = prefix, r->length = (uint32_t)n, r->first_letter = r->sign = 0;
  return n;
}

static void read_text(Features *f, const char *utf8, size_t bytes) {
  const unsigned char *const text = (const unsigned char *)utf8;
  size_t i = 0, left = MOST_CHARACTERS;
  Reader r;
  memset(&r, 0, sizeof r);
  r.features = f, r.word_runs[0] = EDGE, r.solitary = 1;
  while (i < bytes && left) {
    const size_t most = bytes - i < left ? bytes - i : left;
    const size_t taken = READS_LETTERS || r.length ? 0 : take_word(&r, text + i, most);
    const uint32_t c = text[i += taken];
    left -= taken + 1;
    if (c == ' ') {
      ++i, r.previous = r.sign = 0, end_word(&r);
    } else if (c < 0x80) {
      ++i, take(&r, c - 'A' < 26 ? c + 32 : c);
    } else {
      fold(&r, decode(text, bytes, &i));
    }
  }
  end_word(&r);
  if (r.words) advance(&r, EDGE, 1);
  file_batch(f);
}

/* The weighted rows, the squares of their weights, and the number of features with no row. */
typedef struct { double logits[CLASSES], squares, unknown; } Sums;

/* Adds up to BATCH features. One that occurs n times counts 1 + floor(log2(n)) times. */
static void add_rows(Sums *sums, const uint32_t *ids, const uint32_t *counts, uint32_t size) {
  uint32_t places[BATCH], times[BATCH], i, known = 0, all = 0;
  for (i = 0; i < size; ++i) places[i] = word_at(INDEX_AT + 4 * (size_t)(ids[i] >> INDEX_SHIFT));
  for (i = 0; i < size; ++i) {
    size_t place = places[i];
    uint32_t own = READS_PAIRS ? 1 : 1 + (counts[i] > 1);
    while (!READS_PAIRS && counts[i] >> own) ++own;
    place += word_at(IDS_AT + 4 * place) < ids[i];
    place += word_at(IDS_AT + 4 * place) < ids[i];
    while (word_at(IDS_AT + 4 * place) < ids[i]) ++place;
    places[known] = (uint32_t)place, all += times[known] = own;
    known += word_at(IDS_AT + 4 * place) == ids[i];
  }
  for (i = 0; i < known; ++i) {
    const size_t row = ROWS_AT + ROW_BYTES * (size_t)places[i];
    const double idf = float_at(row), scale = times[i] * idf * float_at(row + 4);
    const int8_t *const bytes = (const int8_t *)at(row + 8);
    size_t c;
    sums->squares += times[i] * idf * idf;
    all -= idf > 0 ? times[i] : 0;
    for (c = 0; c < CLASSES; ++c) {
      sums->logits[c] += scale * (IS_INT8 ? bytes[c] : float_at(row + 8 + 4 * c));
    }
  }
  sums->unknown += all;
}

static uint32_t with_side(uint32_t id, uint32_t side) {
  return id_of(((uint64_t)id * 4 + side) * MIX, id & 7);
}

/* Gives each of a pair's n-grams its side, and adds the features for how much is on each side. */
static void compare(Sums *sums, Features *f) {
  uint32_t sides[8][4] = {{0}}, i, kind, side;
  for (i = 0; i < f->used; ++i) {
    ++sides[f->ids[i] & 7][f->counts[i] & 3];
    f->ids[i] = with_side(f->ids[i], f->counts[i]);
  }
  for (kind = 0; kind < 8; ++kind) {
    const uint32_t all = sides[kind][1] + sides[kind][2] + sides[kind][3];
    for (side = 1; COMPARED_KINDS >> kind & 1 && side < 4; ++side) {
      for (i = 0; i * all < OVERLAP_STEPS * sides[kind][side]; ++i) {
        f->batch[i] = with_side((i * 8 + kind) * 8 + OVERLAP, side);
      }
      add_rows(sums, f->batch, f->counts, i);
    }
  }
}

/* These two spare a program the maths library. */
static double root(double x) {
  double y = (x + 1) / 2, next;
  while (x > 0 && (next = (y + x / y) / 2) < y) y = next;
  return x > 0 ? y : 0;
}

static double exp_of_negative(double x) {
  double y;
  int i;
  x = (x > -700 ? x : -700) / 4096;
  y = 1 + x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5))));
  for (i = 0; i < 12; ++i) y *= y;
  return y;
}

static int answer(Sums *sums, float *answers) {
  const double whole = sums->squares + sums->unknown * UNKNOWN_WEIGHT * UNKNOWN_WEIGHT;
  const double length = sums->squares > 0 ? root(sums->squares) : 1;
  const double known = whole > 0 ? root(sums->squares / whole) : 1;
  double *const z = sums->logits, top, total = 0;
  size_t c, best = 0;
  for (c = 0; c < CLASSES; ++c) {
    z[c] = z[c] / length + float_at(BIAS_AT + 4 * c);
    z[c] *= known > LEAST_FAMILIARITY ? known : LEAST_FAMILIARITY;
    if (z[c] > z[best]) best = c;
  }
  for (top = z[best], c = 0; !IS_SCORE && c < CLASSES; ++c) {
    const double odds = exp_of_negative(IS_EXCLUSIVE ? z[c] - top : z[c] < 0 ? z[c] : -z[c]);
    total += z[c] = IS_EXCLUSIVE ? odds : (z[c] < 0 ? odds : 1) / (1 + odds);
  }
  for (c = 0; c < CLASSES; ++c) answers[c] = (float)(IS_EXCLUSIVE ? z[c] / total : z[c]);
  return (int)best;
}

$declaration;
$declaration {
  Features f;
  Sums sums;
  uint32_t i;
  memset(&f, 0, sizeof f), memset(&sums, 0, sizeof sums);
  use_memory(&f, f.first, FIRST_ROOM);
#if READS_PAIRS
  f.side = 1, read_text(&f, first, first_bytes);
  f.side = 2, read_text(&f, second, second_bytes);
#else
  read_text(&f, utf8, bytes);
#endif
  if (READS_PAIRS) compare(&sums, &f);
  for (i = 0; i < f.used; i += BATCH) {
    const uint32_t size = f.used - i < BATCH ? f.used - i : BATCH;
    add_rows(&sums, f.ids + i, f.counts + i, size);
  }
  if (f.ids != f.first) free(f.ids);
  return f.failed ? -1 : answer(&sums, $answers);
}

const int ${name}_class_count = CLASSES;
const char *const ${name}_classes[] = {
$classes};
$rule
static const unsigned char pages[PAGE_COUNT][PAGE] = {
$pages};
