// Finds the keypoints in an image, and draws them. It follows predictor.py and drawing.py.
import { round } from "./planes.js";
import { wholeAnswer } from "./records.js";

const PIXELS_PER_RADIUS = 160;
const LEAST_RADIUS = 3;

/** A function from the input's x and y to those in an image of that width and height. */
function restorer({ width, height, resize }, original) {
  const input = [width, height];
  const zoom = Math.min(width / original[0], height / original[1]);
  const scaled = resize === "stretch" ? input : original.map((side) => Math.max(1, round(side * zoom)));
  return (...place) =>
    place.map((value, axis) => {
      const share = (value - ((input[axis] - scaled[axis]) >> 1)) / scaled[axis];
      return Math.min(Math.max(share, 0), 1) * original[axis];
    });
}

function drawDot({ width, height, data }, { x, y }, colour) {
  const radius = Math.max(LEAST_RADIUS, Math.round(Math.max(width, height) / PIXELS_PER_RADIUS)) + 0.5;
  for (let row = Math.max(0, Math.floor(y - radius)); row < Math.min(height, y + radius); row++) {
    for (let column = Math.max(0, Math.floor(x - radius)); column < Math.min(width, x + radius); column++) {
      if (Math.hypot(column + 0.5 - x, row + 0.5 - y) <= radius) data.set([...colour, 255], 4 * (row * width + column));
    }
  }
}

export function answer(facts, planes, predict, top, pixels) {
  const { classes, colours, threshold, preparation } = facts;
  const { width, height } = pixels;
  const restored = restorer(preparation, [width, height]);
  return wholeAnswer(facts, planes, predict, (output) => {
    const overlay = { width, height, data: new Uint8ClampedArray(pixels.data) };
    const points = classes.map((name, number) => {
      const [x, y] = restored(output[3 * number], output[3 * number + 1]);
      const score = output[3 * number + 2];
      if (score < threshold) return [name, null];
      drawDot(overlay, { x, y }, colours[number]);
      return [name, { x, y, score }];
    });
    const legend = Object.fromEntries(classes.map((name, number) => [name, colours[number]]));
    return { points: Object.fromEntries(points), legend, overlay };
  });
}
