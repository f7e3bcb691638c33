// Lays a drawn digit out as MNIST's are. It follows tipe/readers/digits.py step by step, which gives the reasons.
import { extreme, mapped, placed, ranked, resized, round } from "./planes.js";

export const FIELD = 28;
const [BOX, WORKING, FAINT, THINNEST, USUAL] = [20, 100, 0.25, 0.075, 0.11];

export function asDigit(page) {
  const isDark = borderMedian(page) < (extreme(page, Math.min) + extreme(page, Math.max)) / 2;
  if (page.width === FIELD && page.height === FIELD && (isDark || !extreme(page, Math.max))) return page;
  const ink = inkOf(isDark ? page : mapped(page, (value) => 255 - value));
  const [[left, right], [top, bottom]] = masses(ink).map(extent);
  const small = scaled(thickened(scaled(placed(ink, right - left, bottom - top, -left, -top), WORKING)), BOX);
  const peak = extreme(small, Math.max);
  const digit = mapped(small, (value) => (Math.max(value, 0) * 255) / peak, Float32Array);
  const corner = masses(digit).map((mass) => round(FIELD / 2 - total(mass.map((m, i) => m * i)) / total(mass)));
  return placed(mapped(digit, Number), FIELD, FIELD, ...corner);
}

function total(values) {
  return values.reduce((a, b) => a + b, 0);
}

function borderMedian({ width, height, data }) {
  const column = (x) => Array.from({ length: height }, (_, y) => data[y * width + x]);
  const border = Uint8Array.from([...data.slice(0, width), ...data.slice(-width), ...column(0), ...column(width - 1)]);
  border.sort();
  return (border[border.length / 2 - 1] + border[border.length / 2]) / 2;
}

/** The sums of the columns, and those of the rows. */
function masses({ width, height, data }) {
  const [columns, rows] = [new Float64Array(width), new Float64Array(height)];
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      columns[x] += data[y * width + x];
      rows[y] += data[y * width + x];
    }
  }
  return [columns, rows];
}

function inkOf(page) {
  const coarse = ranked(ranked(resized(page, 24, 24, "box"), 4, Math.min), 4, Math.max);
  const paper = resized(coarse, page.width, page.height, "bilinear");
  const ink = mapped(page, (value, i) => value - paper.data[i]);
  const peak = extreme(ink, Math.max);
  if (peak < 16) throw new RangeError("there is no digit on it: the page is blank");
  return mapped(ink, (value) => (value / peak > FAINT ? Math.floor((255 * value) / peak) : 0));
}

function extent(mass) {
  let sum = 0;
  const sums = mass.map((m) => (sum += m));
  let [start, end] = [0.01, 0.99].map((share) => sums.findIndex((s) => s >= share * sum));
  while (mass[start - 1]) start--;
  while (mass[end]) end++;
  return [start, end];
}

function scaled(image, side) {
  const longer = Math.max(image.width, image.height);
  const [width, height] = [image.width, image.height].map((size) => Math.max(1, round((size * side) / longer)));
  return resized(mapped(image, Number, Float32Array), width, height, "lanczos");
}

function bordered(image, size) {
  return placed(image, image.width + 2 * size, image.height + 2 * size, size, size);
}

function thickened(image) {
  const threshold = 0.4 * extreme(image, Math.max);
  const ink = mapped(bordered(image, 1), (value) => (value > threshold ? 255 : 0));
  const changes = (step) => ink.data.subarray(step).filter((value, i) => value !== ink.data[i]).length;
  const width = (2 * (total(ink.data) / 255)) / (((changes(1) + changes(ink.width)) * Math.PI) / 4);
  if (width >= THINNEST * WORKING) return image;
  const radius = round((USUAL * WORKING - width) / 2);
  return ranked(bordered(ink, radius - 1), radius, Math.max);
}
