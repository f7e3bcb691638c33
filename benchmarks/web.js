// Times an export and onnxruntime-web on one image, turn about, in milliseconds.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

const [TURNS, TURN_MS] = [15, 100];

async function time(run) {
  const start = performance.now();
  let count = 0;
  for (; performance.now() - start < TURN_MS; count++) await run();
  return (performance.now() - start) / count;
}

export async function race(net) {
  ort.env.wasm.numThreads = 1;
  const model = await (await import(`./${net}.mjs`)).load();
  const session = await ort.InferenceSession.create(`./${net}.onnx`, { graphOptimizationLevel: "all" });
  const floats = Float32Array.from({ length: model.inputShape.reduce((a, b) => a * b) }, Math.random);
  const input = new ort.Tensor("float32", floats, [1, ...model.inputShape]);
  const turns = [];
  while (turns.length < TURNS) {
    turns.push([await time(() => model.predict(floats)), await time(() => session.run({ input }))]);
  }
  return turns;
}
