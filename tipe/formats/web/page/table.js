// Writes predictions as the CSV file of `tipe predict --csv`. It follows `csv_rows` in each task's presenter.py.
import { maskName, overlayName, save } from "./saving.js";

const TOP = 3; // labels in a row
const BOX_HEADINGS = ["label", "score", "left", "top", "right", "bottom"];

const rounded = (number, digits) => (number === undefined ? undefined : Number(number.toFixed(digits)));

function rankedCells(labels, firstRank) {
  return labels.flatMap(({ label, probability }, i) => [
    [`label${firstRank + i}`, label],
    [`probability${firstRank + i}`, probability],
  ]);
}

function classCells({ label, probability, top }) {
  const others = top.filter((other) => other.label !== label).slice(0, TOP - 1);
  return [["label", label], ["probability", probability], ...rankedCells(others, 2)];
}

function boxRows({ boxes, doubt }) {
  const rows = boxes.map(({ label, score, box }) => [label, rounded(score, 4), ...box.map((edge) => rounded(edge, 2))]);
  if (!rows.length) rows.push([]);
  return rows.map((values) => [...BOX_HEADINGS.map((heading, i) => [heading, values[i]]), ["doubt", doubt]]);
}

function pointCells(points) {
  return Object.entries(points).flatMap(([name, point]) => [
    [`${name}_x`, rounded(point?.x, 2)],
    [`${name}_y`, rounded(point?.y, 2)],
    [`${name}_score`, rounded(point?.score, 4)],
  ]);
}

/** The rows for one image, whose cells are pairs of a heading and a value. */
function taskRows(name, record) {
  const { boxes, points, shares, values, labels, top } = record;
  if (boxes) return boxRows(record);
  if (points) return [pointCells(points)];
  if (shares) return [[["mask", maskName(name)], ["overlay", overlayName(name)], ...Object.entries(shares)]];
  if (values) return [Object.entries(values)];
  if (labels) return [[["labels", labels.join("; ")], ...rankedCells(top.slice(0, TOP), 1)]];
  return [classCells(record)];
}

function rowsOf({ file, record }) {
  const { unfamiliar = false, unfamiliarity } = record;
  const familiarity = [["unfamiliar", String(unfamiliar)], ["unfamiliarity", rounded(unfamiliarity, 3)]];
  const ending = unfamiliarity === undefined ? [] : familiarity;
  return taskRows(file.name, record).map((cells) => [["file", file.name], ["index"], ...cells, ...ending]);
}

/** A spreadsheet would run a name that starts as a formula does. A signed whole number is none. */
function cellText(value = "") {
  if (typeof value === "number") return value;
  const text = /^\s*[=+\-@]/.test(value) && !/^.\d+$/.test(value) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** Each of the `entries` has a file and its record. */
export function saveTable(entries) {
  const rows = entries.flatMap(rowsOf);
  const grid = [rows[0].map(([heading]) => heading), ...rows.map((row) => row.map(([, value]) => value))];
  save(new Blob(grid.map((row) => `${row.map(cellText)}\n`), { type: "text/csv" }), "predictions.csv");
}
