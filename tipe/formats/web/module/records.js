// What a model's first output means, in the records of `tipe predict --json`. It follows tipe/tasks.

function likeliest(chances, name, count) {
  const all = Array.from(chances, (probability, i) => ({ label: name(i), probability }));
  return all.sort((a, b) => b.probability - a.probability).slice(0, count);
}

function softmax(logits) {
  const peak = logits.reduce((a, b) => Math.max(a, b));
  const weights = Array.from(logits, (x) => Math.exp(x - peak));
  const sum = weights.reduce((a, b) => a + b);
  return weights.map((weight) => weight / sum);
}

export function recordOf({ task, classes, ending }, output, top) {
  const name = (i) => classes?.[i] ?? (task === "regress" && output.length === 1 ? "value" : String(i));
  if (task === "regress") return { values: Object.fromEntries(Array.from(output, (value, i) => [name(i), value])) };
  if (task === "multilabel") {
    const chances = Array.from(output, (x) => (ending ? x : 1 / (1 + Math.exp(-x))));
    const labels = chances.flatMap((chance, i) => (chance > 0.5 ? [name(i)] : []));
    return { labels, top: likeliest(chances, name, top) };
  }
  const best = likeliest(ending === "Softmax" || ending === "Sigmoid" ? output : softmax(output), name, top);
  return { ...best[0], top: best };
}
