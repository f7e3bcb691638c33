// Has the worker run one picture at a time, and shows only what belongs to the newest.
import { $, showAnswer, showMessage, showProgress } from "./answers.js";
import { pixelsOf, refuseDeep } from "./decoding.js";

const worker = new Worker(URL.createObjectURL(new Blob([$("worker").textContent], { type: "text/javascript" })));
let newest = 0; // counts the pictures; those that a newer one overtakes are skipped
let shownFrom = 0; // answers to earlier ones than this are out of date

function ask(message, number) {
  return new Promise((resolve, reject) => {
    worker.onmessage = ({ data }) => {
      if (!("progress" in data)) return data.result ? resolve(data.result) : reject(new Error(data.error));
      if (number >= shownFrom) showProgress(data.progress);
    };
    worker.onerror = () => reject(new Error("its worker failed"));
    worker.postMessage(message);
  });
}

async function load() {
  if (document.readyState === "loading") await new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
  if (!$("end")) throw new Error("This page was cut short. Download it again, or ask for a new copy.");
  const text = $("model").textContent;
  $("model").remove();
  return ask(text).catch((error) => Promise.reject(new Error(`This browser cannot run the model: ${error.message}.`)));
}

export const loading = load();
let queue = loading.catch(() => new Promise(() => {}));

/** Gives the answer or the error; or nothing, if it was overtaken. Screen readers wait for a `live` stream's end. */
export function run(picture, name, live = false) {
  const number = ++newest;
  if (!live) $("verdict").setAttribute("aria-busy", "true");
  queue = queue.then(async () => {
    if (number !== newest) return;
    let outcome;
    try {
      await refuseDeep(picture, (await loading).preparation.scale);
      const pixels = await pixelsOf(picture);
      if (number >= shownFrom) outcome = await ask(pixels, number);
    } catch (error) {
      outcome = { error: error.message };
    }
    if (number < shownFrom) return;
    if (outcome.error) showMessage(`Cannot use ${name}: ${outcome.error}.`, true);
    else showAnswer(outcome, name);
    if (number === newest) $("verdict").setAttribute("aria-busy", String(live));
    return outcome;
  });
  return queue;
}

/** Stops all work, and puts a hint or an error in the answer's place. */
export function forget(message, isError) {
  shownFrom = ++newest;
  worker.postMessage(null);
  $("verdict").setAttribute("aria-busy", "false");
  showMessage(message, isError);
}
