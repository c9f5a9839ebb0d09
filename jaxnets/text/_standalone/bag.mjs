/* Written by jaxnets. A linear model on n-grams, as an ES module with no dependency.
 *
 *   import { classes, $function } from "./this-file.mjs";
 *   $function($texts)
 *
 * Probabilities come as an array, in the order of `classes`. A score is a number.
 */
$constants
const [WORD, PIECE, LEAD, PAIR, SIGN, LETTERS] = [0, 1, 2, 3, 4, 5];

export const classes = Object.freeze($classes);
$rule
const data = (() => {
  const text = atob(encoded()), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new DataView(bytes.buffer);
})();
const wordAt = (offset) => data.getUint32(offset, true);
const floatAt = (offset) => data.getFloat32(offset, true);
const encoder = new TextEncoder();

function foldCharacter(code) {
  let low = 0, high = RUN_COUNT, folded = "";
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (wordAt(RUNS_AT + 8 * middle) <= code) low = middle;
    else high = middle;
  }
  const run = RUNS_AT + 8 * low;
  for (let i = wordAt(run + 4); i < wordAt(run + 12); i++) {
    const letter = wordAt(LETTERS_AT + 4 * i);
    folded += String.fromCodePoint(letter >= RISES ? letter - RISES + code - wordAt(run) : letter);
  }
  return folded;
}

// The engine's own normalisation would change with its version of Unicode.
function fold(text) {
  if (typeof text !== "string") throw new TypeError("expected a string, got " + typeof text);
  if (/^[\0-\x7f]*$$/.test(text)) return text.slice(0, MOST_CHARACTERS).toLowerCase();
  let folded = "", characters = 0;
  for (const character of text) {
    if (characters++ === MOST_CHARACTERS) break;
    folded += foldCharacter(character.codePointAt(0));
  }
  return VERSION > 2 ? folded.replaceAll("i\u0307", "i") : folded;
}

function idOf(hash, kind) {
  const mixed = Number(BigInt.asUintN(64, (hash ^ (hash >> 32n)) * MIX) >> 32n);
  return ((mixed >>> KIND_BITS) << KIND_BITS | kind) >>> 0;
}

// Returns the hashes of the n-grams that end at `item`, given those that end before it.
function extend(runs, item) {
  const longer = runs.slice(0, LONGEST_RUN - 1).map((run) => BigInt.asUintN(64, run * MIX + item));
  return [item, ...longer];
}

// Returns the hashes of a word and of its prefix, and each letter's UTF-8 as a big-endian number.
function spell(text) {
  const letters = [];
  let word = FNV_OFFSET, prefix = word;
  for (const character of text) {
    let letter = 0;
    for (const byte of character < "\x80" ? [character.charCodeAt(0)] : encoder.encode(character)) {
      word = BigInt.asUintN(64, (word ^ BigInt(byte)) * FNV_PRIME);
      letter = 256 * letter + byte;
    }
    if (letters.push(letter) <= PREFIX_LENGTH) prefix = word;
  }
  return [word, prefix, letters];
}

// Returns how often each feature occurs, by its id.
function featuresOf(text) {
  const counts = new Map(), edge = BigInt(EDGE);
  let runs = [edge], solitary = 1, words = 0;
  const add = (hash, kind) => {
    const id = idOf(BigInt(hash), kind);
    counts.set(id, (counts.get(id) ?? 0) + 1);
  };
  // Words of one character, as in Chinese, are solitary, and form runs longer than a pair.
  const advance = (word, isSolitary) => {
    runs = extend(runs, word);
    solitary = isSolitary ? solitary + 1 : 0;
    for (const run of runs.slice(1, solitary)) add(run, PIECE);
  };
  for (const [token, isWord] of fold(text).matchAll(/([0-9a-z\x80-\uffff]+)|[!-/:-@[-`{-~]+/g)) {
    if (!isWord) {
      for (let i = 0; VERSION > 2 && i < token.length; i++) {
        add(token.charCodeAt(i), SIGN);
        if (i) add(token.charCodeAt(i - 1) << 8 | token.charCodeAt(i), SIGN);
      }
      continue;
    }
    const [word, prefix, letters] = spell(token);
    add(word, WORD);
    add(prefix, PIECE);
    if (words < LEAD_WORDS) add(prefix, LEAD);
    advance(word, letters.length === 1 && letters[0] > 0xffff);
    if (words++ && solitary < 2) add(runs[1], PAIR);
    if (!READS_LETTERS || letters.length < 2) continue;
    if (/[0-9]/.test(token)) add(/[^0-9]/.test(token) ? CODE : NUMBER, SIGN);
    let own = [edge];
    for (const letter of [...letters, EDGE]) {
      own = extend(own, BigInt(letter));
      for (const run of own.slice(letter === EDGE ? 1 : 0)) add(run, LETTERS);
    }
  }
  if (words) advance(edge, true);
  return counts;
}

// An n-gram's side is 1 if it is in the first text, 2 in the second, and 3 in both.
function featuresOfPair(first, second) {
  const counts = new Map(), sides = Array.from({ length: 8 }, () => [0, 0, 0, 0]);
  const add = (id, side) => counts.set(idOf(BigInt.asUintN(64, BigInt(4 * id + side) * MIX), id & 7), 1);
  for (const id of new Set([...first.keys(), ...second.keys()])) {
    const side = first.has(id) + 2 * second.has(id);
    add(id, side);
    sides[id & 7][side]++;
  }
  sides.forEach((own, kind) => {
    const all = own[1] + own[2] + own[3];
    for (let side = 1; COMPARED_KINDS >> kind & 1 && side < 4; side++) {
      for (let i = 0; i * all < OVERLAP_STEPS * own[side]; i++) add((i * 8 + kind) * 8 + OVERLAP, side);
    }
  });
  return counts;
}

function logitsOf(counts) {
  const sums = new Array(CLASSES).fill(0);
  let squares = 0, unknown = 0;
  for (const [id, count] of counts) {
    let place = wordAt(INDEX_AT + 4 * (id >>> INDEX_SHIFT));
    while (wordAt(IDS_AT + 4 * place) < id) place++;
    const times = 32 - Math.clz32(count), row = ROWS_AT + ROW_BYTES * place;
    const idf = wordAt(IDS_AT + 4 * place) === id ? floatAt(row) : 0;
    if (!idf) {
      unknown += times;
      continue;
    }
    squares += times * idf * idf;
    const scale = times * idf * floatAt(row + 4);
    for (let c = 0; c < CLASSES; c++) {
      sums[c] += scale * (IS_INT8 ? data.getInt8(row + 8 + c) : floatAt(row + 8 + 4 * c));
    }
  }
  const whole = squares + unknown * UNKNOWN_WEIGHT ** 2, length = Math.sqrt(squares) || 1;
  const familiarity = Math.max(whole ? Math.sqrt(squares / whole) : 1, LEAST_FAMILIARITY);
  return sums.map((sum, c) => (sum / length + floatAt(BIAS_AT + 4 * c)) * familiarity);
}

export function $function($texts) {
  const each = [$texts].map(featuresOf);
  const logits = logitsOf(READS_PAIRS ? featuresOfPair(...each) : each[0]);
  if (IS_SCORE) return logits[0];
  if (!IS_EXCLUSIVE) return logits.map((logit) => 1 / (1 + Math.exp(-logit)));
  const top = Math.max(...logits), odds = logits.map((logit) => Math.exp(logit - top));
  const total = odds.reduce((a, b) => a + b);
  return odds.map((own) => own / total);
}

function encoded() {
  return "$data";
}
