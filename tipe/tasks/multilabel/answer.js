import { likeliest, wholeAnswer } from "./records.js";

export function answer(facts, planes, predict, top) {
  return wholeAnswer(facts, planes, predict, (output) => {
    const chances = Array.from(output, (x) => (facts.ending ? x : 1 / (1 + Math.exp(-x))));
    const names = facts.classes ?? chances.map((_, i) => String(i));
    const labels = names.filter((_, i) => chances[i] > facts.thresholds[i]);
    return { labels, top: likeliest(chances, facts.classes, top) };
  });
}
