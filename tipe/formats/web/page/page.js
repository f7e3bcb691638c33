// Takes pictures from the pad, files, drops, the clipboard and the camera, and has the worker run them.
import { $, showAnswer, showMessage } from "./answers.js";
import { drawingPad } from "./pad.js";

const worker = new Worker(URL.createObjectURL(new Blob([$("worker").textContent], { type: "text/javascript" })));

function ask(message) {
  return new Promise((resolve, reject) => {
    worker.onmessage = ({ data }) => (data.result ? resolve(data.result) : reject(new Error(data.error)));
    worker.onerror = () => reject(new Error("its worker failed"));
    worker.postMessage(message);
  });
}

const loading = ask($("model").textContent);
$("model").remove();
let queue = loading;
let newest = 0; // counts the pictures; those that a newer one overtakes are skipped
let shownFrom = 0; // answers to earlier ones than this are out of date

/** While a stream of pictures is `live`, screen readers are told to wait for its end. */
function run(picture, name, live = false) {
  const number = ++newest;
  if (!live) $("result").setAttribute("aria-busy", "true");
  queue = queue.then(async () => {
    if (number !== newest) return;
    try {
      const answer = await ask(picture);
      if (number < shownFrom) return;
      $("error").textContent = "";
      showAnswer(answer);
    } catch (error) {
      if (number >= shownFrom) showMessage(`Cannot use ${name}: ${error.message}.`, true);
    }
    if (number === newest) $("result").setAttribute("aria-busy", String(live));
  });
  return queue;
}

function forget(message, isError) {
  shownFrom = ++newest;
  $("result").setAttribute("aria-busy", "false");
  showMessage(message, isError);
}

/** Shows one of "pad", "invitation", "preview" and "video", and turns the camera off for the others. */
function display(id) {
  for (const part of $("stage").children) part.hidden = part.id !== id;
  $("camera").textContent = id === "video" ? "Stop the camera" : "Use the camera";
  if (id === "video") return;
  $("video").srcObject?.getTracks().forEach((track) => track.stop());
  $("video").srcObject = null;
}

function open(file, name = file.name) {
  URL.revokeObjectURL($("preview").src);
  Object.assign($("preview"), { src: URL.createObjectURL(file), alt: name });
  display("preview");
  showMessage("Working…");
  run(file, name);
}

async function film() {
  const video = $("video");
  $("camera").disabled = true; // until the user has answered the browser's question
  try {
    video.srcObject = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
    display("video");
    await video.play();
  } catch (error) {
    display("invitation");
    forget(`Cannot use the camera: ${error.message}.`, true);
  }
  $("camera").disabled = false;
  for (const stream = video.srcObject; stream?.active && stream === video.srcObject; ) {
    const frame = await createImageBitmap(video);
    if (stream === video.srcObject) await run(frame, "the camera's picture", true);
    frame.close();
    await new Promise(requestAnimationFrame);
  }
}

/** Keeps the last frame, as a photo. */
function stopFilming() {
  const { videoWidth, videoHeight } = $("video");
  const canvas = Object.assign(document.createElement("canvas"), { width: videoWidth, height: videoHeight });
  canvas.getContext("2d").drawImage($("video"), 0, 0);
  canvas.toBlob((photo) => (photo ? open(photo, "the camera's picture") : display("invitation")));
}

function receive(event, transfer) {
  event.preventDefault();
  document.body.classList.remove("dragging");
  if (transfer.files.length) open(transfer.files[0]);
  else forget("That is not a picture file. Save or copy the picture itself, and try again.", true);
}

function start({ preparation }) {
  const hint = preparation.digit ? "Draw a digit to see the answer" : "Give it a picture to see the answer";
  const home = preparation.digit ? "pad" : "invitation";
  const wipe = drawingPad($("canvas"), $("cursor"), (pixels, isDrawing) =>
    pixels ? run(pixels, "the drawing", isDrawing) : forget(hint),
  );
  if (preparation.digit) $("about").textContent = "A neural network that reads handwriting.";
  $("input-title").textContent = preparation.digit ? "Draw a digit" : "Your picture";
  $("clear").hidden = $("keys").hidden = !preparation.digit;
  $("camera").hidden = preparation.digit || !navigator.mediaDevices;
  $("clear").onclick = () => {
    display("pad");
    wipe();
  };
  $("choose").onclick = $("invitation").onclick = () => $("file").click();
  $("camera").onclick = () => ($("video").srcObject ? stopFilming() : film());
  $("preview").onerror = () => display(home);
  $("file").onchange = () => {
    if ($("file").files.length) open($("file").files[0]);
    $("file").value = ""; // so that the same file can be chosen again
  };
  document.onpaste = (event) => receive(event, event.clipboardData);
  document.ondrop = (event) => receive(event, event.dataTransfer);
  document.ondragleave = () => document.body.classList.remove("dragging");
  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.add("dragging");
  };
  display(home);
  forget(hint);
  $("controls").disabled = false;
  document.body.dataset.ready = performance.now();
  if ($("file").files.length) $("file").onchange();
}

loading.then(start, (error) => forget(`This browser cannot run the model: ${error.message}.`, true));
