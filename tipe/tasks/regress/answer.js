import { wholeAnswer } from "./records.js";

export function answer(facts, planes, predict) {
  return wholeAnswer(facts, planes, predict, (output) => {
    const name = (i) => facts.classes?.[i] ?? (output.length === 1 ? "value" : String(i));
    return { values: Object.fromEntries(Array.from(output, (value, i) => [name(i), value])) };
  });
}
