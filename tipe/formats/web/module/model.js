// The module's interface, which model.d.mts describes. The export writes what data.js stands for at the end,
// and takes answer.js from the folder of the model's task.
import { answer } from "./answer.js";
import { FACTS, PACKED } from "./data.js";
import { pixelsOf, refuseDeep } from "./decoding.js";
import { judgeOf } from "./familiarity.js";
import { asPixels, prepared } from "./images.js";
import { instantiate } from "./weights.js";

const LONGEST_STRETCH = 100; // milliseconds of tiles, after which the thread takes its messages

export async function load() {
  const { task, classes, inputShape, outputShape, preparation, inputSize, outputSizes } = structuredClone(FACTS);
  const wasm = await instantiate(FACTS, PACKED);
  const input = new Float32Array(wasm.memory.buffer, wasm.input(), inputSize);
  const output = new Float32Array(wasm.memory.buffer, wasm.output(), outputSizes.reduce((a, b) => a + b));
  const features = new Float32Array(wasm.memory.buffer, wasm.output() + output.byteLength, FACTS.familiar?.size ?? 0);
  const unfamiliarityOf = FACTS.familiar && judgeOf(FACTS.familiar);

  function predict(floats) {
    if (floats?.length !== inputSize) {
      throw new RangeError(`expected the ${inputSize} numbers of ${JSON.stringify(inputShape)}, not ${floats?.length}`);
    }
    const isBytes = floats instanceof Uint8Array || floats instanceof Uint8ClampedArray;
    input.set(isBytes ? Float32Array.from(floats, (byte) => byte / 255) : floats);
    for (let i = 0; i < inputSize; i++) {
      if (!Number.isFinite(input[i])) throw new RangeError(`input ${i} is not a finite number`);
    }
    wasm.predict();
    return output.slice();
  }

  async function predictImage(source, { top = 3, signal, onProgress } = {}) {
    if (!preparation) throw new TypeError(`the model takes no images: its input is ${JSON.stringify(inputShape)}`);
    await refuseDeep(source, preparation.scale);
    const pixels = await pixelsOf(source);
    const planes = prepared(preparation, pixels);
    const start = performance.now();
    let rested = start;
    async function beforeTile(share) {
      if (performance.now() - rested < LONGEST_STRETCH) return;
      onProgress?.(share);
      await new Promise((resolve) => setTimeout(resolve));
      signal?.throwIfAborted();
      rested = performance.now();
    }
    const pending = answer(FACTS, planes, predict, top, pixels, beforeTile);
    const unfamiliarity = unfamiliarityOf?.(features); // before another image can take their place
    const flag = { ...(unfamiliarityOf && { unfamiliarity }), ...(unfamiliarity > 1 && { unfamiliar: true }) };
    const record = { ...(await pending), ...flag };
    return { ...record, milliseconds: performance.now() - start, seen: asPixels(planes) };
  }

  return { task, classes, inputShape, outputShape, preparation, predict, predictImage };
}
