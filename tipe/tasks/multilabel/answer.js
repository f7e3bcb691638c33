import { likeliest, wholeAnswer } from "./records.js";

export function answer(facts, planes, predict, top) {
  return wholeAnswer(facts, planes, predict, (output) => {
    const chances = Array.from(output, (x) => (facts.ending ? x : 1 / (1 + Math.exp(-x))));
    const labels = chances.flatMap((chance, i) => (chance > facts.thresholds[i] ? [facts.classes?.[i] ?? String(i)] : []));
    return { labels, top: likeliest(chances, facts.classes, top) };
  });
}
