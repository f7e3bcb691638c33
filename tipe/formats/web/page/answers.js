// Shows a prediction. Names are only ever set as text.
import { maskFile, maskName, overlayName, save } from "./saving.js";

const MOST_LABELS = 100; // past which they would hide the image
const SMALLEST_LABEL = 11; // pixels
const LABELS_PER_SIDE = 36; // how many labels, one above another, would fill the image's longer side

export const $ = (id) => document.getElementById(id);
const percent = new Intl.NumberFormat("en", { style: "percent", minimumFractionDigits: 1 }).format;
const amount = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 }).format;
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;

function row(name, text, share, colour) {
  const item = $("row").content.cloneNode(true);
  item.querySelector(".name").textContent = name;
  item.querySelector(".value").textContent = text;
  if (colour === undefined) item.querySelector(".swatch").remove();
  for (const part of colour === undefined ? [] : item.querySelectorAll(".swatch, .fill")) {
    part.style.background = colour ? `rgb(${colour})` : "var(--line)";
  }
  if (share === undefined) item.querySelector(".bar").remove();
  else item.querySelector(".fill").style.width = `${100 * share}%`;
  return item;
}

function paint(canvas, { width, height, data }) {
  Object.assign(canvas, { width, height });
  canvas.getContext("2d").putImageData(new ImageData(data, width, height), 0, 0);
}

/** Writes each box's class and score at its top left corner. */
function labelBoxes(canvas, boxes, legend) {
  const pen = canvas.getContext("2d");
  const size = Math.max(SMALLEST_LABEL, Math.round(Math.max(canvas.width, canvas.height) / LABELS_PER_SIDE));
  Object.assign(pen, { font: `${size}px sans-serif`, textBaseline: "top" });
  for (const { label, score, box } of [...boxes].reverse()) { // the best comes last, and so lies on top
    const text = ` ${label} ${score.toFixed(2)} `;
    const { width } = pen.measureText(text);
    const left = Math.max(0, Math.min(box[0], canvas.width - width));
    const top = Math.max(0, box[1] - size);
    pen.fillStyle = `rgb(${legend[label]})`;
    pen.fillRect(left, top, width, size);
    pen.fillStyle = "black";
    pen.fillText(text, left, top);
  }
}

/** A line that says the answer, and its parts: each a name, a number, that as text, and any share for a bar. */
export function wordsOf({ label, labels, top, values, shares, counts, points }) {
  const parts = (numbers, say) => Object.entries(numbers).map(([name, x]) => [name, x, say(x)]);
  if (values) {
    const rows = parts(values, (x) => (Math.abs(x) < 1000 ? amount(x) : whole(x)));
    return [`${rows[0][0]}: ${rows[0][2]}`, rows];
  }
  if (counts) {
    const found = parts(counts, whole).filter(([, count]) => count);
    return [found.map(([name, , text]) => `${text} ${name}`).join(", ") || "Nothing found", parts(counts, whole)];
  }
  if (points) {
    const say = (point) => (point ? `${whole(point.x)} across, ${whole(point.y)} down` : "not visible");
    const rows = parts(points, say).map((part) => [...part, part[1]?.score ?? 0]);
    return [`${Object.values(points).filter(Boolean).length} of ${rows.length} points visible`, rows];
  }
  if (shares) return ["Shares of the image", parts(shares, percent).map((part) => [...part, part[1]])];
  const rows = top.map(({ label, probability }) => [label, probability, percent(probability), probability]);
  return [label ?? (labels.join(", ") || "None of the labels"), rows];
}

/** Half a digit is always unfamiliar, so nothing is said of that while the pen `isDrawing`. */
export function showAnswer(answer, name, isDrawing) {
  const { overlay, mask, boxes, legend, palette, unfamiliar, doubt, seen, milliseconds } = answer;
  const [headline, rows] = wordsOf(answer);
  $("unfamiliar").hidden = !unfamiliar || isDrawing;
  $("doubt").hidden = !doubt;
  $("doubt").textContent = doubt ? `The counts may be wrong: ${doubt}.` : "";
  $("overlay").hidden = $("saving").hidden = !overlay;
  $("save-mask").hidden = !mask;
  if (overlay) paint($("overlay"), overlay);
  if (boxes?.length <= MOST_LABELS) labelBoxes($("overlay"), boxes, legend);
  $("save-overlay").onclick = () => $("overlay").toBlob((blob) => save(blob, overlayName(name)));
  $("save-mask").onclick = async () => save(await maskFile(mask, palette), maskName(name));
  if ($("answer").textContent !== headline) $("answer").textContent = headline; // a screen reader says each change
  $("rows").replaceChildren(...rows.map(([name, , text, share]) => row(name, text, share, legend?.[name])));
  paint($("seen"), seen);
  $("seen-size").textContent = `${seen.width} × ${seen.height} pixels`;
  $("time").textContent = milliseconds < 1 ? "under 1 ms" : `${whole(milliseconds)} ms`;
  $("error").textContent = "";
  $("working").hidden = true;
  document.body.classList.add("answered");
}

/** Takes the last answer away, and puts a hint or an error in its place. */
export function showMessage(text, isError = false) {
  $("answer").textContent = isError ? "" : text;
  $("error").textContent = isError ? text : "";
  $("rows").replaceChildren();
  $("overlay").hidden = $("unfamiliar").hidden = $("doubt").hidden = $("working").hidden = $("saving").hidden = true;
  document.body.classList.remove("answered");
}

export function showProgress(share) {
  $("progress").value = share;
  $("working").hidden = false;
}
