// What the tasks' answers have in common. Each task's own answer.js makes its records of `tipe predict --json`.
import { asInput } from "./images.js";

/** The answer for a whole image: `recordOf` its first output, and all the outputs. */
export function wholeAnswer({ preparation, outputSizes }, planes, predict, recordOf) {
  const output = predict(asInput(planes, preparation.layout));
  return { ...recordOf(output.subarray(0, outputSizes[0])), output };
}

export function likeliest(chances, classes, count) {
  const all = Array.from(chances, (probability, i) => ({ label: classes?.[i] ?? String(i), probability }));
  return all.sort((a, b) => b.probability - a.probability).slice(0, count);
}
