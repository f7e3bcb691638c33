// How unlike the training images one is; above 1, it is unfamiliar. It follows tipe/network/familiarity.py.
import { bytesOf } from "./weights.js";

/** A function of the head's features. */
export function judgeOf({ floats, directions, limit, size }) {
  const [numbers, signed] = [new Float32Array(bytesOf(floats).buffer), new Int8Array(bytesOf(directions).buffer)];
  return (features) => {
    const x = Array.from(features, (value, i) => (value - numbers[i]) * numbers[size + i]);
    const rest = [...x];
    numbers.subarray(2 * size).forEach((scale, k) => {
      const along = scale * scale * x.reduce((sum, value, i) => sum + value * signed[k * size + i], 0);
      for (let i = 0; i < size; i++) rest[i] -= along * signed[k * size + i];
    });
    return rest.reduce((sum, value) => sum + value * value, 0) / Math.max(limit, 1e-30);
  };
}
