// Segments a picture of any size, a tile at a time. It follows tiling.py and overlays.py.
import { asInput, asPixels } from "./pictures.js";
import { plane, tileStarts } from "./planes.js";

const OPACITY = 0.4;

/** Each tile's start along an axis, with the weights by which it fades into its neighbours. */
function fades(size, tile) {
  const starts = tileStarts(size, tile);
  const ramp = Array.from({ length: tile }, (_, i) => (Math.min(i, tile - 1 - i) + 0.5) ** 2);
  const totals = new Float64Array(Math.max(size, tile));
  for (const start of starts) ramp.forEach((weight, i) => (totals[start + i] += weight));
  return starts.map((start) => [start, ramp.map((weight, i) => weight / totals[start + i])]);
}

/** Past its far edges, a picture is mirrored. */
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

async function maskOf({ preparation, ending, colours, outputSizes }, planes, predict, beforeTile) {
  const [{ width, height }, { width: across, height: down }] = [preparation, planes[0]];
  const [rows, columns, mask] = [fades(down, height), fades(across, width), plane(across, down, Uint8Array)];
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
    for (let i = 0; i < done; i++) {
      mask.data[top * across + i] = sums.reduce((best, sum, c) => (sum[i] > sums[best][i] ? c : best), 0);
    }
    for (const sum of sums) sum.copyWithin(0, done).fill(0, sum.length - done);
  }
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
