// From anything that a browser can draw to { width, height, data } with RGBA bytes.

const CANVAS_PIXELS = 2 ** 22; // a phone's canvas holds fewer pixels than its photos have
const ORIENTATION = 0x0112; // EXIF's tag; for each of its values, where the file's x and y axes point
const AXES = [[1, 0, 0, 1], [-1, 0, 0, 1], [-1, 0, 0, -1], [1, 0, 0, -1]];
AXES.push([0, 1, 1, 0], [0, 1, -1, 0], [0, -1, -1, 0], [0, -1, 1, 0]);

/** The image is upright. As in tipe, colour profiles are ignored. */
export async function pixelsOf(source) {
  if (source?.data) {
    if (source.data.length === 4 * source.width * source.height && source.data.length) return source;
    throw new RangeError(`${source.data.length} bytes are not ${source.width} by ${source.height} pixels of RGBA`);
  }
  if (!globalThis.createImageBitmap) throw new TypeError("outside a browser, give { width, height, data } of RGBA");
  if (!readsTruly()) {
    throw new Error("this browser hides pixels from pages, against fingerprinting; allow it to read canvas data here");
  }
  const [bitmap, [a, b, c, d]] = await opened(source).catch(async (cause) => {
    throw new TypeError(source instanceof Blob ? await whyNot(source) : "it is not an image", { cause });
  });
  const [width, height] = a ? [bitmap.width, bitmap.height] : [bitmap.height, bitmap.width];
  const [data, band] = [new Uint8ClampedArray(4 * width * height), Math.min(height, Math.ceil(CANVAS_PIXELS / width))];
  const context = new OffscreenCanvas(width, band).getContext("2d", { willReadFrequently: true });
  context.globalCompositeOperation = "copy";
  for (let top = 0; top < height; top += band) {
    context.setTransform(a, b, c, d, a + c < 0 ? width : 0, (b + d < 0 ? height : 0) - top);
    context.drawImage(bitmap, 0, 0);
    data.set(context.getImageData(0, 0, width, Math.min(band, height - top)).data, 4 * width * top);
  }
  bitmap.close();
  return { width, height, data };
}

/** Firefox's privacy.resistFingerprinting gives noise for any canvas. */
function readsTruly() {
  const context = new OffscreenCanvas(4, 4).getContext("2d", { willReadFrequently: true });
  context.fillStyle = "#808080";
  context.fillRect(0, 0, 4, 4);
  return context.getImageData(0, 0, 4, 4).data.every((level, i) => i % 4 === 3 || Math.abs(level - 128) < 4);
}

async function whyNot(file) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer()));
  const kind = /^(II[*+]|MM.[*+])/.test(start) ? "TIFF" : /ftyp(hei|hev|m[is]f1)/.test(start) && "HEIC";
  if (kind) return `this browser cannot open ${kind}; save it as JPEG or PNG`;
  if (/^(\xff\xd8|\x89PNG|GIF8|RIFF)/.test(start)) return "it is damaged, or was cut short";
  return start ? "it is not an image that this browser can open" : "the file is empty";
}

/** A browser keeps the high 8 of a PNG's 16 bits, which is of use only if the model's `scale` is the full one. */
export async function refuseDeep(source, scale) {
  if (!scale || String(scale) === "0,65535" || !(source instanceof Blob)) return;
  const start = new Uint8Array(await source.slice(0, 25).arrayBuffer());
  if (start[0] === 0x89 && start[24] === 16) throw new RangeError("it has 16 bits, of which a browser reads only 8");
}

/** Browsers apply EXIF's orientation, but not all to WebP or PNG. There it is taken out, and applied here. */
async function opened(source) {
  let orientation = 1;
  if (source instanceof Blob && /^(.PNG|.{4,8}WEBP)/s.test(await source.slice(0, 12).text())) {
    const file = new DataView(await source.arrayBuffer());
    orientation = takeOrientation(file);
    source = new Blob([file]);
  }
  return [await createImageBitmap(source, { colorSpaceConversion: "none" }), AXES[orientation - 1] ?? AXES[0]];
}

/** In a PNG this spoils the chunk's checksum, so a browser passes over it. */
function takeOrientation(file) {
  const word = (at) => String.fromCharCode(...new Uint8Array(file.buffer, at, 4));
  const isPng = file.getUint8(0) === 0x89;
  const sizeOf = (at) => (isPng ? 12 + file.getUint32(at) : 8 + 2 * Math.ceil(file.getUint32(at + 4, true) / 2));
  for (let chunk = isPng ? 8 : 12; chunk + 24 <= file.byteLength; chunk += sizeOf(chunk)) {
    if (word(chunk + (isPng ? 4 : 0)).toUpperCase() !== "EXIF") continue;
    const start = chunk + (word(chunk + 8) === "Exif" ? 14 : 8);
    const isLittle = word(start).startsWith("II");
    const tags = start + file.getUint32(start + 4, isLittle) + 2;
    for (let i = 0, at = tags; at + 12 <= file.byteLength && i < file.getUint16(tags - 2, isLittle); i++, at += 12) {
      if (file.getUint16(at, isLittle) !== ORIENTATION) continue;
      const found = file.getUint16(at + 8, isLittle);
      file.setUint16(at + 8, 1, isLittle);
      return found;
    }
  }
  return 1;
}
