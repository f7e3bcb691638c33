// One channel of an image: { width, height, data }, with bytes or floats row by row.

export function plane(width, height, Type = Uint8ClampedArray) {
  return { width, height, data: new Type(width * height) };
}

export function mapped(source, change, Type = Uint8ClampedArray) {
  const result = plane(source.width, source.height, Type);
  for (let i = 0; i < result.data.length; i++) result.data[i] = change(source.data[i], i);
  return result;
}

/** `source` at (left, top) on a plane of `fill`. What sticks out is cut off. */
export function placed(source, width, height, left, top, fill = 0) {
  const result = plane(width, height, source.data.constructor);
  const [start, end] = [Math.max(0, -left), Math.min(source.width, width - left)];
  result.data.fill(fill);
  for (let y = Math.max(0, -top); y < Math.min(source.height, height - top); y++) {
    const row = source.data.subarray(y * source.width + start, y * source.width + end);
    result.data.set(row, (y + top) * width + left + start);
  }
  return result;
}

/** As Python rounds: a half goes to the even number. */
export function round(x) {
  return Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x);
}

const sinc = (x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);
const cubic = (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0);
const FILTERS = {
  box: { radius: 0.5, weight: (x) => (x > -0.5 && x <= 0.5 ? 1 : 0) },
  bilinear: { radius: 1, weight: (x) => Math.max(0, 1 - Math.abs(x)) },
  bicubic: { radius: 2, weight: (x) => cubic(Math.abs(x)) },
  lanczos: { radius: 3, weight: (x) => (Math.abs(x) < 3 ? sinc(x) * sinc(x / 3) : 0) },
};

/** The pixels of a row that make the one at `centre`. A filter widens with the `scale`, which antialiases. */
function taps(method, centre, scale, width) {
  if (method === "nearest") return { first: Math.min(Math.floor(centre), width - 1), weights: Float64Array.of(1) };
  const [{ radius, weight }, spread] = [FILTERS[method], Math.max(scale, 1)];
  const first = Math.max(0, Math.floor(centre - radius * spread + 0.5));
  const length = Math.min(width, Math.floor(centre + radius * spread + 0.5)) - first;
  const weights = Float64Array.from({ length }, (_, i) => weight((first + i + 0.5 - centre) / spread));
  const total = weights.reduce((a, b) => a + b);
  return { first, weights: weights.map((w) => w / total) };
}

/** Makes `count` pixels of each row's stretch from `start` to `end`, and transposes the result. */
function resizedRows({ width, height, data }, count, method, start, end) {
  const [result, scale] = [plane(height, count, data.constructor), (end - start) / count];
  const windows = Array.from({ length: count }, (_, x) => taps(method, start + (x + 0.5) * scale, scale, width));
  const nudge = data instanceof Float32Array ? 0 : 1e-6; // so that a byte's half rounds up
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < count; x++) {
      const { first, weights } = windows[x];
      let sum = nudge;
      for (let i = 0; i < weights.length; i++) sum += weights[i] * data[y * width + first + i];
      result.data[x * height + y] = sum;
    }
  }
  return result;
}

/** With the results of Pillow's resize, which a canvas does not give. */
export function resized(source, width, height, method, box = [0, 0, source.width, source.height]) {
  const [left, top, right, bottom] = box;
  return resizedRows(resizedRows(source, width, method, left, right), height, method, top, bottom);
}

/** What `pick` (Math.min or Math.max) finds in the square around each pixel. */
export function ranked(source, radius, pick) {
  const rows = ({ width, height, data }) => {
    const result = plane(height, width);
    for (let y = 0; y < height; y++) {
      for (let x = 0; x < width; x++) {
        const [start, end] = [Math.max(0, x - radius), Math.min(width, x + radius + 1)];
        let found = data[y * width + x];
        for (let i = start; i < end; i++) found = pick(found, data[y * width + i]);
        result.data[x * height + y] = found;
      }
    }
    return result;
  };
  return rows(rows(source));
}

export function extreme({ data }, pick) {
  let found = data[0];
  for (let i = 1; i < data.length; i++) found = pick(found, data[i]);
  return found;
}

/** Where tiles start along an axis: evenly spread, and overlapping by at least a quarter. */
export function tileStarts(size, tile) {
  const spare = Math.max(0, size - tile);
  const count = 1 + Math.ceil(spare / (tile - Math.floor(tile / 4)));
  return Array.from({ length: count }, (_, i) => Math.floor((i * spare) / Math.max(1, count - 1)));
}
