// Shows a prediction. Names are only ever set as text.

export const $ = (id) => document.getElementById(id);
const percent = new Intl.NumberFormat("en", { style: "percent", minimumFractionDigits: 1 }).format;
const amount = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 }).format;
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;

function row(name, text, share) {
  const item = $("row").content.cloneNode(true);
  item.querySelector(".name").textContent = name;
  item.querySelector(".value").textContent = text;
  if (share === undefined) item.querySelector(".bar").remove();
  else item.querySelector(".fill").style.width = `${100 * share}%`;
  return item;
}

function paint(canvas, { width, height, data }) {
  Object.assign(canvas, { width, height });
  canvas.getContext("2d").putImageData(new ImageData(data, width, height), 0, 0);
}

export function showAnswer({ label, labels, top, values, shares, overlay, unfamiliar, seen, milliseconds }) {
  const regions = shares && Object.entries(shares).map(([label, probability]) => ({ label, probability }));
  const numbers = Object.entries(values ?? {}).map(([name, x]) => [name, Math.abs(x) < 1000 ? amount(x) : whole(x)]);
  const bars = (regions ?? top)?.map((choice) => row(choice.label, percent(choice.probability), choice.probability));
  const found = regions ? "Shares of the picture" : (label ?? (labels?.join(", ") || "None of the labels"));
  const headline = values ? numbers[0].join(": ") : found;
  $("unfamiliar").hidden = !unfamiliar;
  $("overlay").hidden = !overlay;
  if (overlay) paint($("overlay"), overlay);
  if ($("answer").textContent !== headline) $("answer").textContent = headline; // a screen reader says each change
  $("rows").replaceChildren(...(bars ?? numbers.map(([name, text]) => row(name, text))));
  paint($("seen"), seen);
  $("seen-size").textContent = `${seen.width} × ${seen.height} pixels`;
  $("time").textContent = milliseconds < 1 ? "under 1 ms" : `${whole(milliseconds)} ms`;
  $("result").className = "card";
}

/** Takes the last answer away, and puts a hint or an error in its place. */
export function showMessage(text, isError = false) {
  $("answer").textContent = isError ? "" : text;
  $("error").textContent = isError ? text : "";
  $("rows").replaceChildren();
  $("overlay").hidden = $("unfamiliar").hidden = true;
  $("result").className = "card empty";
}
