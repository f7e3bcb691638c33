// Every file that the page has been given, with its answer. Files wait here for their turn.
import { $, wordsOf } from "./answers.js";
import { predict } from "./jobs.js";
import { saveTable } from "./table.js";

const STATE_TEXTS = { waiting: "Waiting…", running: "Working…", stopped: "Stopped" };

let entries = []; // each has a file, its item in the list, a state, and a record once it is done
let isWorking = false;

const inState = (...states) => entries.filter(({ state }) => states.includes(state));

function setState(entry, state, text = STATE_TEXTS[state]) {
  entry.state = state;
  entry.item.querySelector(".said").textContent = text;
}

function updateControls() {
  $("list").hidden = !entries.length;
  $("list-title").textContent = `Files: ${inState("done").length} of ${entries.length} done`;
  $("stop-list").hidden = !inState("waiting", "running").length;
  $("continue-list").hidden = !inState("stopped").length;
  $("save-list").disabled = !entries.some(({ record }) => record);
}

function summaryOf(outcome) {
  const [line, parts] = wordsOf(outcome);
  const said = outcome.shares ? parts.map(([name, , text]) => `${name}: ${text}`).join(", ") : line;
  const remark = outcome.doubt ?? (outcome.unfamiliar ? "unfamiliar" : "");
  return remark ? `${said} (${remark})` : said;
}

/** Waits for an entry's `job`, and keeps its outcome. If the job is interrupted, the entry waits for another turn. */
async function follow(entry, job) {
  if (entry.state !== "done") setState(entry, "running");
  entry.job = job;
  updateControls();
  const outcome = await job;
  if (outcome?.error) {
    setState(entry, "done", `Not used: ${outcome.error}`);
  } else if (outcome) {
    entry.record = { ...outcome, overlay: null, mask: null, seen: null, output: null }; // which would fill the memory
    setState(entry, "done", summaryOf(outcome));
  } else if (entry.state === "running" && entry.job === job) {
    setState(entry, "waiting");
  }
  updateControls();
}

async function workThroughList() {
  if (isWorking) return;
  isWorking = true;
  for (let [next] = inState("waiting"); next; [next] = inState("waiting")) await follow(next, predict(next.file));
  isWorking = false;
}

async function select(entry, show) {
  $("files").querySelector("[aria-current]")?.removeAttribute("aria-current");
  entry.item.querySelector("button").setAttribute("aria-current", "true");
  await follow(entry, show(entry.file));
  workThroughList();
}

/** Adds files to the end of the list, and shows the first. `show` puts a file on the stage, and gives its outcome. */
export function addToList(files, show) {
  const added = files.map((file) => {
    const entry = { file, item: $("entry").content.firstElementChild.cloneNode(true) };
    const button = entry.item.querySelector("button");
    button.textContent = file.name;
    button.onclick = () => {
      select(entry, show);
      $("verdict").scrollIntoView();
    };
    setState(entry, "waiting");
    $("files").append(entry.item);
    return entry;
  });
  entries = entries.concat(added);
  select(added[0], show);
}

/** Gives no more files a turn, until the user asks to continue. */
export function stopList() {
  for (const entry of inState("waiting", "running")) setState(entry, "stopped");
  updateControls();
}

$("stop-list").onclick = () => {
  stopList();
  $("continue-list").focus();
};
$("continue-list").onclick = () => {
  for (const entry of inState("stopped")) setState(entry, "waiting");
  workThroughList();
  updateControls();
};
$("clear-list").onclick = () => {
  entries = [];
  $("files").replaceChildren();
  updateControls();
  $("choose").focus();
};
$("save-list").onclick = () => saveTable(entries.filter(({ record }) => record));
