// Finds boxes in an image of any size. It follows predicting.py and finding.py.
import { asInput } from "./images.js";
import { placed, resized, round, tileStarts } from "./planes.js";

const [SEAM, DOUBLE, GREY, UNUSUAL_SCALE, LEAST_SERIOUS] = [8, 0.4, 128, 2, 0.1];

function overlap(a, b) {
  const area = (box) => (box[2] - box[0]) * (box[3] - box[1]);
  const [across, down] = [0, 1].map((i) => Math.max(0, Math.min(a[i + 2], b[i + 2]) - Math.max(a[i], b[i])));
  return (across * down) / (area(a) + area(b) - across * down);
}

/** How far a place lies inside the stretch of an axis that is nearest to one tile's middle. */
function depthIn(place, starts, number, side) {
  const line = (i) => (starts[i - 1] + starts[i] + side) / 2;
  const [low, high] = [number ? line(number) : -Infinity, number + 1 < starts.length ? line(number + 1) : Infinity];
  return Math.min(place - low, high - place);
}

async function boxesIn({ preparation, threshold, outputSizes }, planes, predict, original, beforeTile) {
  const { width, height, resize, interpolation } = preparation;
  const zoom = resize === "tile" ? preparation.zoom : Math.min(width / original[0], height / original[1]);
  const size = resize === "stretch" ? [width, height] : original.map((side) => Math.max(1, round(side * zoom)));
  const corners = (tile, i) => (size[i] > tile ? tileStarts(size[i], tile) : [-((tile - size[i]) >> 1)]);
  const [lefts, tops] = [width, height].map(corners);
  const scaled = planes.map((one) => (resize === "tile" && zoom !== 1 ? resized(one, ...size, interpolation) : one));
  const found = [];
  const limit = outputSizes[0] / 6;
  let isFull = false;
  for (const [row, top] of tops.entries()) {
    for (const [column, left] of lefts.entries()) {
      const tile = row * lefts.length + column;
      await beforeTile(tile / (tops.length * lefts.length));
      const cut = (colour) => (resize === "tile" ? placed(colour, width, height, -left, -top, GREY) : colour);
      const output = predict(asInput(scaled.map(cut), "NCHW"));
      isFull ||= output[6 * (limit - 1 - Math.floor(limit / 10)) + 4] >= Math.max(threshold, LEAST_SERIOUS);
      for (let i = 0; i < outputSizes[0] && output[i + 4] >= threshold; i += 6) {
        const edges = [left, top, left, top].map((start, side) => start + output[i + side]);
        const [x, y] = [0, 1].map((axis) => (edges[axis] + edges[axis + 2]) / 2);
        const depth = Math.min(depthIn(x, lefts, column, width), depthIn(y, tops, row, height));
        const box = edges.map((edge, side) => Math.min(Math.max(edge / size[side % 2], 0), 1) * original[side % 2]);
        if (depth > -SEAM && box[2] > box[0] && box[3] > box[1]) {
          found.push({ kind: output[i + 5], score: output[i + 4], box, tile, isNear: depth < 2 * SEAM });
        }
      }
    }
  }
  const kept = [];
  for (const one of found.sort((a, b) => b.score - a.score)) {
    const isSame = ({ isNear, tile, kind, box }) =>
      isNear && tile !== one.tile && kind === one.kind && overlap(box, one.box) > DOUBLE;
    if (!(one.isNear && kept.some(isSame))) kept.push(one);
  }
  return [kept, isFull];
}

function doubtOf({ imageSides }, side, isFull) {
  const isUnusual = imageSides && (side < imageSides[0] / UNUSUAL_SCALE || side > imageSides[1] * UNUSUAL_SCALE);
  const doubt = [isFull && "too many objects", isUnusual && "unusual size"].filter(Boolean).join(", ");
  return doubt ? { doubt } : {};
}

function outline({ width, height, data }, box, colour) {
  const pen = Math.max(2, Math.round(Math.max(width, height) / 300));
  const [left, top, right, bottom] = box.map(Math.round);
  for (let y = top; y < bottom; y++) {
    const isEdge = y < top + pen || y >= bottom - pen;
    for (let x = left; x < right; x++) {
      if (!isEdge && x === left + pen) x = Math.max(x, right - pen);
      data.set([...colour, 255], 4 * (y * width + x));
    }
  }
}

export async function answer(facts, planes, predict, top, pixels, beforeTile) {
  const [{ classes, colours }, { width, height }] = [facts, pixels];
  const [found, isFull] = await boxesIn(facts, planes, predict, [width, height], beforeTile);
  const overlay = { width, height, data: new Uint8ClampedArray(pixels.data) };
  for (const { box, kind } of found) outline(overlay, box, colours[kind]);
  return {
    boxes: found.map(({ kind, score, box }) => ({ label: classes[kind], score, box })),
    counts: Object.fromEntries(classes.map((name, kind) => [name, found.filter((one) => one.kind === kind).length])),
    ...doubtOf(facts, Math.max(width, height), isFull),
    legend: Object.fromEntries(classes.map((name, kind) => [name, colours[kind]])),
    overlay,
  };
}
