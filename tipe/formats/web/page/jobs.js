// Has the worker run one image at a time. The image on the stage goes first; the list's files fill the time between.
import { $, showAnswer, showMessage, showProgress } from "./answers.js";
import { pixelsOf, refuseDeep } from "./decoding.js";

const worker = new Worker(URL.createObjectURL(new Blob([$("worker").textContent], { type: "text/javascript" })));
let newest = 0; // counts the stage's images; one that a newer one overtakes is skipped
let interruptions = 0; // a job that was asked for before the last one is out of date

function ask(message, onProgress) {
  return new Promise((resolve, reject) => {
    worker.onmessage = ({ data }) => {
      if ("progress" in data) onProgress(data.progress);
      else if (data.result) resolve(data.result);
      else reject(new Error(data.error));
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

/** Gives an image's prediction or `{ error }` when its turn has come; or nothing, if it was interrupted or unwanted. */
export function predict(image, isWanted = () => true, onProgress = () => {}) {
  const before = interruptions;
  const isCurrent = () => interruptions === before;
  queue = queue.then(async () => {
    if (!isCurrent() || !isWanted()) return;
    let outcome;
    try {
      await refuseDeep(image, (await loading).preparation.scale);
      const pixels = await pixelsOf(image);
      if (isCurrent()) outcome = await ask(pixels, (share) => isCurrent() && onProgress(share));
    } catch (error) {
      outcome = { error: error.message };
    }
    return isCurrent() ? outcome : undefined;
  });
  return queue;
}

/** Predicts for the stage's image, and shows the outcome. Screen readers wait for a `live` stream's end. */
export async function predictAndShow(image, name, live = false) {
  const number = ++newest;
  if (!live) $("verdict").setAttribute("aria-busy", "true");
  const outcome = await predict(image, () => number === newest, showProgress);
  if (!outcome) return;
  if (outcome.error) showMessage(`Cannot use ${name}: ${outcome.error}.`, true);
  else showAnswer(outcome, name, live && !$("pad").hidden);
  if (number === newest) $("verdict").setAttribute("aria-busy", String(live));
  return outcome;
}

/** Interrupts the worker, and puts a hint or an error in the answer's place. The list tries its file again. */
export function interrupt(message, isError) {
  interruptions++;
  worker.postMessage(null);
  $("verdict").setAttribute("aria-busy", "false");
  showMessage(message, isError);
}
