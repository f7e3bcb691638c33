import { likeliest, wholeAnswer } from "./records.js";

function softmax(logits) {
  const peak = logits.reduce((a, b) => Math.max(a, b));
  const weights = Array.from(logits, (x) => Math.exp(x - peak));
  const sum = weights.reduce((a, b) => a + b);
  return weights.map((weight) => weight / sum);
}

export function answer(facts, planes, predict, top) {
  return wholeAnswer(facts, planes, predict, (output) => {
    const chances = ["Softmax", "Sigmoid"].includes(facts.ending) ? output : softmax(output);
    const best = likeliest(chances, facts.classes, top);
    const reached = facts.thresholds?.findIndex((least, i) => chances[i] >= least) ?? -1;
    const label = facts.classes?.[reached] ?? String(reached);
    const winner = reached < 0 ? best[0] : { label, probability: chances[reached] };
    return { ...winner, top: best, unfamiliar: false };
  });
}
