// Turns strokes into an image like MNIST's: ink that fits a box of 20 pixels, with its centre of
// mass in the middle of 28. Shrinking the pad's picture would make a large digit faint and a small
// one a blot, so the strokes are scaled first, then drawn again with a pen of MNIST's usual width.

export const SIZE = 28;
const BOX = 20;
const PEN = 2.5;
const MIDDLE = 14; // the index of the centre pixel, counting from 0 as MNIST does
const FINE = 6; // each pixel averages FINE x FINE samples, for anti-aliasing
export const SMALLEST = 0.04; // a drawing under this fraction of the pad is a shaky tap: a dot

/** Returns the two corners of the box around some points, and its longer side. */
export function boxOf(points) {
  const [low, high] = [Math.min, Math.max].map((pick) =>
    points.reduce((a, b) => [pick(a[0], b[0]), pick(a[1], b[1])]),
  );
  return { low, high, side: Math.max(high[0] - low[0], high[1] - low[1]) };
}

/** Leaves out the small marks that are far from the digit, since they would shrink it. */
function withoutStrays(strokes) {
  const sides = strokes.map((stroke) => boxOf(stroke).side);
  const main = strokes.filter((_, i) => sides[i] >= Math.max(SMALLEST, Math.max(...sides) / 4));
  if (!main.length) return strokes;
  const { low, high, side } = boxOf(main.flat());
  const isNear = (point) => point.every((at, i) => Math.max(low[i] - at, at - high[i]) < side / 2);
  return strokes.filter((stroke) => stroke.some(isNear));
}

/** Converts lists of [x, y] in 0..1 to 784 bytes, row by row, where 255 is full ink. */
export function toPixels(drawn) {
  if (!drawn.length) return new Uint8ClampedArray(SIZE * SIZE);
  const strokes = withoutStrays(drawn);
  const { low, high, side } = boxOf(strokes.flat());
  const scale = (BOX - PEN) / Math.max(side, SMALLEST);
  const drawAround = (centre) => {
    const place = (value, axis) => centre[axis] + scale * (value - (low[axis] + high[axis]) / 2);
    return draw(strokes.map((stroke) => stroke.map((point) => point.map(place))));
  };
  const mass = centreOfMass(drawAround([MIDDLE, MIDDLE]));
  return drawAround(mass.map((found) => 2 * MIDDLE - found));
}

/** Rasterises without a canvas: browsers draw differently, and some add noise to pixels read. */
function draw(strokes) {
  const [side, reach] = [SIZE * FINE, (PEN * FINE) / 2];
  const inked = new Uint8Array(side * side);
  const span = (a, b) => [
    Math.max(0, Math.ceil(Math.min(a, b) - reach)),
    Math.min(side - 1, Math.max(a, b) + reach),
  ];
  for (const stroke of strokes) {
    const path = stroke.map((point) => point.map((value) => (value + 0.5) * FINE - 0.5));
    path.forEach((to, i) => {
      const from = path[i - 1] ?? to;
      const [[left, right], [top, bottom]] = [span(from[0], to[0]), span(from[1], to[1])];
      for (let y = top; y <= bottom; y++) {
        for (let x = left; x <= right; x++) {
          inked[y * side + x] ||= distance(x, y, from, to) <= reach;
        }
      }
    });
  }
  const counts = new Uint8Array(SIZE * SIZE);
  inked.forEach((ink, i) => {
    counts[Math.floor(i / side / FINE) * SIZE + Math.floor((i % side) / FINE)] += ink;
  });
  return Uint8ClampedArray.from(counts, (count) => (255 * count) / FINE ** 2);
}

/** Returns the distance from the point (x, y) to a line segment. */
function distance(x, y, [x0, y0], [x1, y1]) {
  const [dx, dy] = [x1 - x0, y1 - y0];
  const along = ((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1);
  const t = Math.min(1, Math.max(0, along));
  return Math.hypot(x - x0 - t * dx, y - y0 - t * dy);
}

function centreOfMass(pixels) {
  const sum = (weight) => pixels.reduce((total, ink, i) => total + ink * weight(i), 0);
  return [(i) => i % SIZE, (i) => Math.floor(i / SIZE)].map((at) => sum(at) / sum(() => 1));
}
