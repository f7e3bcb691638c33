// Restores the code and the arrays that tipe/formats/web/weights.py stored.

const STORED_TYPES = { float32: Float32Array, int32: Int32Array, float16: Uint16Array, int8: Int8Array };
const BLOCK = 16; // outputs whose weights alternate

/** The exports of a WebAssembly instance that has its arrays filled in. */
export async function instantiate(facts, packed) {
  const buffer = await unpacked(packed);
  let position = 0;
  const take = (Type, count) => new Type(buffer.slice(position, (position += count * Type.BYTES_PER_ELEMENT)));
  const { exports } = (await WebAssembly.instantiate(take(Uint8Array, facts.codeBytes), { Math })).instance;
  for (const { array, offset, type, count, scales, isTaps } of facts.pieces) {
    let values = take(STORED_TYPES[type], count);
    if (scales) values = widened(values, take(Float32Array, scales));
    if (isTaps) values = transformed(values, facts.winograd);
    new Uint8Array(exports.memory.buffer).set(new Uint8Array(values.buffer), exports.array(array) + offset);
  }
  return exports;
}

export function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}

function unpacked(base64) {
  return new Response(new Response(bytesOf(base64)).body.pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
}

/** The value of a finite float16. */
function fromHalf(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
  return ((bits >> 15 ? -1 : 1) * (exponent ? (1024 + fraction) * (1 << (exponent - 1)) : fraction)) / 2 ** 24;
}

function widened(values, scales) {
  const [result, run] = [new Float32Array(values.length), (values.length / scales.length) * BLOCK];
  const isHalf = values instanceof Uint16Array;
  for (let i = 0; i < values.length; i++) {
    result[i] = (isHalf ? fromHalf(values[i]) : values[i]) * scales[Math.floor(i / run) * BLOCK + (i % BLOCK)];
  }
  return result;
}

/** The product of Winograd's matrix and nine rows of taps. */
function transformed(taps, matrix) {
  const length = taps.length / 9;
  const result = new Float32Array(matrix.length * length);
  matrix.forEach((factors, point) => {
    const sums = new Float64Array(length);
    factors.forEach((factor, tap) => {
      for (let i = 0; factor && i < length; i++) sums[i] += factor * taps[tap * length + i];
    });
    result.set(sums, point * length);
  });
  return result;
}
