// From an image to the model's input, as its preparation says. It follows tipe/readers/images.py.
import { asDigit, FIELD } from "./digits.js";
import { extreme, mapped, placed, plane, resized, round } from "./planes.js";

const PAD_GREY = 128;

/** A plane for each of the input's channels. */
export function prepared(record, pixels) {
  if (record.digit) {
    const border = Math.floor((record.width - FIELD) / 2);
    const digit = placed(asDigit(pageOf(pixels)), FIELD + 2 * border, FIELD + 2 * border, border, border);
    return Array(record.channels).fill(fitted(record, digit, PAD_GREY));
  }
  const ground = record.background ?? Array(3).fill(PAD_GREY);
  if (record.channels === 1) return [fitted(record, luma(coloursOn(pixels, 255)), grey(...ground))];
  if (record.channels === 3) return coloursOn(pixels, 255).map((colour, c) => fitted(record, colour, ground[c]));
  if (record.channels !== 4) throw new RangeError(`images have 1, 3 or 4 channels, not ${record.channels}`);
  const alpha = fitted(record, mapped(plane(pixels.width, pixels.height), (_, i) => pixels.data[4 * i + 3]), 255);
  const unweighted = (colour, c) =>
    mapped(fitted(record, colour, ground[c]), (value, i) => (255 * value) / alpha.data[i]);
  return [...coloursOn(pixels, 0).map(unweighted), alpha];
}

/** Red, green and blue, with what is transparent on a grey `ground`. */
function coloursOn({ width, height, data }, ground) {
  return [0, 1, 2].map((channel) => {
    const result = plane(width, height);
    for (let i = 0; i < width * height; i++) {
      result.data[i] = ground + ((data[4 * i + channel] - ground) * data[4 * i + 3]) / 255;
    }
    return result;
  });
}

const grey = (red, green, blue) => (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16;

function luma([red, green, blue]) {
  return mapped(red, (value, i) => grey(value, green.data[i], blue.data[i]));
}

/** A drawing goes on white, unless its ink is white. */
function pageOf(pixels) {
  const onWhite = coloursOn(pixels, 255);
  const isUnseen = onWhite.every((colour) => extreme(colour, Math.min) > 250);
  return luma(isUnseen ? coloursOn(pixels, 0) : onWhite);
}

function fitted(record, source, fill) {
  const { width, height, interpolation } = record;
  if (record.resize === "tile") return source;
  const [wide, high] = [width, height].map((size) => Math.floor(size / record.crop));
  if (record.resize === "pad") {
    const scale = Math.min(wide / source.width, high / source.height);
    const [across, down] = [source.width, source.height].map((size) => Math.max(1, round(size * scale)));
    const [left, top] = [width - across, height - down].map((spare) => (spare > 0 ? spare >> 1 : round(spare / 2)));
    return placed(resized(source, across, down, interpolation), width, height, left, top, fill);
  }
  const keepsShape = record.resize === "crop";
  const across = keepsShape ? Math.max(wide, Math.floor((high * source.width) / source.height)) : wide;
  const down = keepsShape ? Math.max(high, Math.floor((wide * source.height) / source.width)) : high;
  const [x, y] = [round((across - width) / 2), round((down - height) / 2)];
  const [left, right] = [x, x + width].map((edge) => (source.width * edge) / across);
  const [top, bottom] = [y, y + height].map((edge) => (source.height * edge) / down);
  return resized(source, width, height, interpolation, [left, top, right, bottom]);
}

export function asInput(planes, layout) {
  const [channels, pixels] = [planes.length, planes[0].data.length];
  const [channelStep, pixelStep] = layout === "NHWC" ? [1, channels] : [pixels, 1];
  const input = new Float32Array(channels * pixels);
  planes.forEach(({ data }, channel) => {
    for (let i = 0; i < pixels; i++) input[channel * channelStep + i * pixelStep] = data[i] / 255;
  });
  return input;
}

export function asPixels(planes) {
  const { width, height } = planes[0];
  const data = new Uint8ClampedArray(4 * width * height).fill(255);
  (planes.length === 1 ? Array(3).fill(planes[0]) : planes).forEach((colour, channel) => {
    for (let i = 0; i < width * height; i++) data[4 * i + channel] = colour.data[i];
  });
  return { width, height, data };
}
