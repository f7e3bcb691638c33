// Saves files, under the names and in the forms that `tipe predict` gives them.

const PNG_SIGNATURE = Uint8Array.of(0x89, 0x50, 0x4e, 0x47, 0x0d, 0x0a, 0x1a, 0x0a);
const EIGHT_BITS_WITH_PALETTE = [8, 3, 0, 0, 0];
const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, byte) => {
  for (let bit = 0; bit < 8; bit++) byte = byte & 1 ? 0xedb88320 ^ (byte >>> 1) : byte >>> 1;
  return byte;
});

const stemOf = (name) => name.replace(/\.\w+$/, "");
export const maskName = (name) => `${stemOf(name)}_mask.png`;
export const overlayName = (name) => `${stemOf(name)}_overlay.png`;

export function save(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

const crc32 = (bytes) => ~bytes.reduce((crc, byte) => CRC_TABLE[(crc ^ byte) & 255] ^ (crc >>> 8), -1) >>> 0;
const bigEndian = (number) => Uint8Array.of(number >>> 24, number >>> 16, number >>> 8, number);
const ascii = (text) => new TextEncoder().encode(text);

function pngChunk(type, content) {
  const body = new Uint8Array(4 + content.length);
  body.set(ascii(type));
  body.set(content, 4);
  return new Blob([bigEndian(content.length), body, bigEndian(crc32(body))]);
}

/**
 * A PNG file whose pixel values are the class numbers, which a canvas cannot write. It follows `write_mask` in
 * overlays.py, with the checksum by which tipe tells a prediction from a mask that someone has corrected.
 */
export async function maskFile({ width, height, data }, colours) {
  const rows = new Uint8Array((width + 1) * height); // each starts with a 0, for "not filtered"
  for (let y = 0; y < height; y++) rows.set(data.subarray(y * width, (y + 1) * width), y * (width + 1) + 1);
  const compressed = new Response(new Blob([rows]).stream().pipeThrough(new CompressionStream("deflate")));
  const palette = colours.length > 2 ? colours.flatMap((colour) => colour ?? [0, 0, 0]) : [0, 0, 0, 255, 255, 255];
  const chunks = [
    pngChunk("IHDR", [...bigEndian(width), ...bigEndian(height), ...EIGHT_BITS_WITH_PALETTE]),
    pngChunk("PLTE", palette),
    pngChunk("tEXt", ascii(`Comment\0predicted by tipe, ${crc32(data).toString(16).padStart(8, "0")}`)),
    pngChunk("IDAT", new Uint8Array(await compressed.arrayBuffer())),
    pngChunk("IEND", []),
  ];
  return new Blob([PNG_SIGNATURE, ...chunks], { type: "image/png" });
}
