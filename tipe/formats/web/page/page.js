// Takes pictures from the pad, files, drops, the clipboard and the camera. It starts while the model is still loading.
import { $ } from "./answers.js";
import { forget, loading, run } from "./jobs.js";
import { addToList, clearList } from "./list.js";
import { drawingPad } from "./pad.js";

const CAMERA_TROUBLES = {
  NotAllowedError: "This page may not use the camera. Allow it in the browser's settings, or choose a picture.",
  NotFoundError: "This device has no camera. Choose a picture instead.",
  NotReadableError: "The camera is in use by another program. Close that, and try again.",
};
let home = "invitation";
let shown = 0; // counts what the stage has shown

/** Shows one of "pad", "invitation", "preview" and "video", and turns the camera off for the others. */
function display(id) {
  shown++;
  for (const part of $("stage").children) part.hidden = part.id !== id;
  $("keys").hidden = id !== "pad";
  $("input-title").textContent = id === "pad" ? "Draw a digit" : "Your picture";
  $("camera").textContent = id === "video" ? "Stop the camera" : "Use the camera";
  if (id === "video") return;
  $("video").srcObject?.getTracks().forEach((track) => track.stop());
  $("video").srcObject = null;
}

function open(file, name = file.name) {
  URL.revokeObjectURL($("preview").src);
  Object.assign($("preview"), { src: URL.createObjectURL(file), alt: name });
  display("preview");
  forget(document.body.dataset.ready ? "Working…" : "Loading the model…");
  return run(file, name);
}

async function openAll(files) {
  clearList();
  let last;
  for (const file of files) {
    const outcome = await (last = open(file));
    if (!outcome) return;
    if (files.length > 1) addToList(file.name, outcome, files.length, () => last.then(() => open(file)));
  }
}

async function film() {
  const [video, before] = [$("video"), ++shown];
  forget("Waiting for the camera…");
  try {
    const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
    if (shown !== before) return stream.getTracks().forEach((track) => track.stop()); // the user has gone on
    video.srcObject = stream;
    display("video");
    await video.play();
    while (stream.active && stream === video.srcObject) {
      await run(video, "the camera's picture", true);
      await new Promise(requestAnimationFrame);
    }
    if (stream === video.srcObject) throw new Error("it has stopped");
  } catch (error) {
    if (shown > before + 1 || (shown > before && !video.srcObject)) return;
    display("invitation");
    forget(CAMERA_TROUBLES[error.name] ?? "The camera does not work. Try again, or choose a picture.", true);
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
  if (transfer.files.length) openAll([...transfer.files]);
  else forget("That is not a picture file. Save or copy the picture itself, and try again.", true);
}

function start({ preparation }) {
  const hint = preparation.digit ? "Draw a digit to see the answer" : "Give it a picture to see the answer";
  const wipe = drawingPad($("canvas"), $("cursor"), (pixels, isDrawing) =>
    pixels ? run(pixels, "the drawing", isDrawing) : forget(hint),
  );
  home = preparation.digit ? "pad" : "invitation";
  if (preparation.digit) $("about").textContent = "A neural network that reads handwriting.";
  $("clear").hidden = !preparation.digit;
  $("camera").hidden = preparation.digit || !navigator.mediaDevices;
  $("clear").onclick = () => {
    display("pad");
    wipe();
  };
  $("controls").disabled = false;
  document.body.dataset.ready = performance.now();
  if (shown) return; // a file was dropped meanwhile
  display(home);
  forget(hint);
}

$("choose").onclick = $("invitation").onclick = () => $("file").click();
$("camera").onclick = () => ($("video").srcObject ? stopFilming() : film());
$("cancel").onclick = () => {
  if ($("video").srcObject) display(home);
  forget("Stopped. Give it another picture.");
};
$("preview").onerror = () => display(home);
$("file").onchange = () => {
  if ($("file").files.length) openAll([...$("file").files]);
  $("file").value = ""; // so that the same file can be chosen again
};
document.onpaste = (event) => receive(event, event.clipboardData);
document.ondrop = (event) => receive(event, event.dataTransfer);
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
loading.then(start, (error) => forget(error.message, true));
