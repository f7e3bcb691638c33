// The answers for several files, as a list that can be saved.
import { $, save, wordsOf } from "./answers.js";

let records = [];

/** A spreadsheet would run a name that starts as a formula does. */
function cell(value = "") {
  return typeof value === "number" ? value : `"${value.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
}

function csv() {
  const names = [...new Set(records.flatMap(({ numbers }) => [...numbers.keys()]))];
  const rows = records.map(({ words, numbers }) => [...words, ...names.map((name) => numbers.get(name))]);
  return [["file", "answer", "remark", ...names], ...rows].map((row) => `${row.map(cell)}\r\n`).join("");
}

export function clearList() {
  records = [];
  $("files").replaceChildren();
  $("list").hidden = true;
}

/** `outcome` is an answer or an error. Pressing the file's name calls `show`. */
export function addToList(file, outcome, total, show) {
  const [line, parts] = outcome.error ? ["", []] : wordsOf(outcome);
  const remark = outcome.error ?? outcome.doubt ?? (outcome.unfamiliar ? "unfamiliar" : "");
  const said = outcome.shares ? parts.map(([name, , text]) => `${name} ${text}`).join(", ") : line;
  const columnsOf = ([name, point]) => ["x", "y", "score"].map((key) => [`${name}_${key}`, point?.[key]]);
  records.push({ words: [file, said, remark], numbers: new Map(outcome.points ? parts.flatMap(columnsOf) : parts) });
  const item = $("entry").content.cloneNode(true);
  Object.assign(item.querySelector("button"), { textContent: file, onclick: show });
  item.querySelector(".said").textContent = [said, remark].filter(Boolean).join(": ");
  $("files").append(item);
  $("list-title").textContent = `${records.length} of ${total} files`;
  $("save-list").onclick = () => save(new Blob(["\ufeff", csv()], { type: "text/csv" }), "answers.csv");
  $("list").hidden = false;
}
