// Segments an image of any size, a tile at a time. It follows tiling.py and overlays.py.
import { asInput, asPixels } from "./images.js";
import { plane, resized, round, tileStarts } from "./planes.js";

const OPACITY = 0.4;

/** Each tile's start along an axis, with the weights by which it fades into its neighbours. */
function fades(size, tile) {
  const starts = tileStarts(size, tile);
  const ramp = Array.from({ length: tile }, (_, i) => (Math.min(i, tile - 1 - i) + 0.5) ** 2);
  const totals = new Float64Array(Math.max(size, tile));
  for (const start of starts) ramp.forEach((weight, i) => (totals[start + i] += weight));
  return starts.map((start) => [start, ramp.map((weight, i) => weight / totals[start + i])]);
}

/** Past its far edges, an image is mirrored. */
function tileOf(source, left, top, width, height) {
  const mirrored = (i, size) => Math.min(i % (2 * size), 2 * size - 1 - (i % (2 * size)));
  const tile = plane(width, height);
  for (let y = 0; y < height; y++) {
    const row = mirrored(top + y, source.height) * source.width;
    for (let x = 0; x < width; x++) tile.data[y * width + x] = source.data[row + mirrored(left + x, source.width)];
  }
  return tile;
}

/** A model with one channel gives the second of two classes. */
function logitsOf(output, pixels, ending) {
  const first = () => Array.from(output, (x) => (ending ? 1 - x : 0));
  const both = output.length > pixels ? output : Float32Array.from([...first(), ...output]);
  return ending === "Softmax" || ending === "Sigmoid" ? both.map((x) => Math.log(Math.max(x, 1e-30))) : both;
}

/** Gives `take` each finished band: every class's logits, the place of its first pixel, and its number of pixels. */
async function blend({ preparation, ending, colours, outputSizes }, planes, predict, beforeTile, take) {
  const [{ width, height }, { width: across, height: down }] = [preparation, planes[0]];
  const [rows, columns] = [fades(down, height), fades(across, width)];
  const sums = colours.map(() => new Float32Array(height * across));
  for (const [row, [top, rowWeights]] of rows.entries()) {
    for (const [column, [left, weights]] of columns.entries()) {
      await beforeTile((row + column / columns.length) / rows.length);
      const output = predict(asInput(planes.map((colour) => tileOf(colour, left, top, width, height)), "NCHW"));
      const logits = logitsOf(output.subarray(0, outputSizes[0]), width * height, ending);
      sums.forEach((sum, c) => {
        for (let y = 0; y < height; y++) {
          for (let x = 0; x < Math.min(width, across); x++) {
            sum[y * across + left + x] += rowWeights[y] * weights[x] * logits[(c * height + y) * width + x];
          }
        }
      });
    }
    const done = ((rows[row + 1]?.[0] ?? down) - top) * across; // no later tile reaches these pixels
    take(sums, top * across, done);
    for (const sum of sums) sum.copyWithin(0, done).fill(0, sum.length - done);
  }
}

async function maskOf(facts, planes, predict, beforeTile) {
  const [{ width, height }] = planes;
  const mask = plane(width, height, Uint8Array);
  const decide = (logits, start, count) => {
    for (let i = 0; i < count; i++) {
      mask.data[start + i] = logits.reduce((best, one, c) => (one[i] > logits[best][i] ? c : best), 0);
    }
  };
  const size = [width, height].map((side) => Math.max(1, round(side * facts.preparation.zoom)));
  if (size[0] === width && size[1] === height) {
    await blend(facts, planes, predict, beforeTile, decide);
    return mask;
  }
  const small = facts.colours.map(() => plane(...size, Float32Array));
  const keep = (logits, start, count) => logits.forEach((one, c) => small[c].data.set(one.subarray(0, count), start));
  await blend(facts, planes.map((one) => resized(one, ...size, "bilinear")), predict, beforeTile, keep);
  decide(small.map((one) => resized(one, width, height, "bilinear").data), 0, width * height);
  return mask;
}

export async function answer(facts, planes, predict, top, pixels, beforeTile) {
  const [{ classes, colours }, mask] = [facts, await maskOf(facts, planes, predict, beforeTile)];
  const [overlay, counts] = [asPixels(planes), colours.map(() => 0)];
  mask.data.forEach((c, i) => {
    counts[c]++;
    for (let k = 0; c && k < 3; k++) overlay.data[4 * i + k] += OPACITY * (colours[c][k] - overlay.data[4 * i + k]);
  });
  const shares = Object.fromEntries(counts.map((count, c) => [classes[c], count / mask.data.length]));
  const legend = Object.fromEntries(classes.map((name, c) => [name, c ? colours[c] : null]));
  return { mask, overlay, shares, legend, palette: classes.map((name) => legend[name]) };
}
