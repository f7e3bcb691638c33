// Takes images from the pad, files, drops, the clipboard and the camera. It starts while the model is still loading.
import { $ } from "./answers.js";
import { interrupt, loading, predictAndShow } from "./jobs.js";
import { addToList, stopList } from "./list.js";
import { drawingPad } from "./pad.js";

const CAMERA_TROUBLES = {
  NotAllowedError: "This page may not use the camera. Allow it in the browser's settings, or choose an image.",
  NotFoundError: "This device has no camera. Choose an image instead.",
  NotReadableError: "The camera is in use by another program. Close that, and try again.",
};
const SOURCES = ["pad", "invitation", "preview", "video"];
let home = "invitation";
let hasFailedToLoad = false;
let shown = 0; // counts what the stage has shown

/** Shows one of the SOURCES, and turns the camera off for the others. */
function display(id) {
  shown++;
  for (const source of SOURCES) $(source).hidden = source !== id;
  $("keys").hidden = id !== "pad";
  $("input-title").textContent = id === "pad" ? "Draw a digit" : "Your image";
  $("camera").textContent = id === "video" ? "Stop the camera" : "Use the camera";
  if (id === "video") return;
  $("video").srcObject?.getTracks().forEach((track) => track.stop());
  $("video").srcObject = null;
}

function open(file, name = file.name) {
  URL.revokeObjectURL($("preview").src);
  Object.assign($("preview"), { src: URL.createObjectURL(file), alt: name });
  display("preview");
  interrupt(document.body.dataset.ready ? "Working…" : "Loading the model…");
  return predictAndShow(file, name);
}

async function film() {
  const [video, before] = [$("video"), ++shown];
  interrupt("Waiting for the camera…");
  try {
    const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
    if (shown !== before) return stream.getTracks().forEach((track) => track.stop()); // the user has gone on
    video.srcObject = stream;
    display("video");
    await video.play();
    while (stream.active && stream === video.srcObject) {
      await predictAndShow(video, "the camera's image", true);
      await new Promise(requestAnimationFrame);
    }
    if (stream === video.srcObject) throw new Error("it has stopped");
  } catch (error) {
    if (shown > before + 1 || (shown > before && !video.srcObject)) return;
    display("invitation");
    interrupt(CAMERA_TROUBLES[error.name] ?? "The camera does not work. Try again, or choose an image.", true);
  }
}

/** Keeps the last frame, as a photo. */
function stopFilming() {
  const { videoWidth, videoHeight } = $("video");
  const canvas = Object.assign(document.createElement("canvas"), { width: videoWidth, height: videoHeight });
  canvas.getContext("2d").drawImage($("video"), 0, 0);
  canvas.toBlob((photo) => (photo ? open(photo, "the camera's image") : display("invitation")));
}

function receive(event, transfer) {
  event.preventDefault();
  document.body.classList.remove("dragging");
  if (hasFailedToLoad) return; // whose message stays
  if (transfer.files.length) addToList([...transfer.files], open);
  else $("error").textContent = "That is not an image file. Save or copy the image itself, and try again.";
}

function start({ preparation }) {
  const hint = preparation.digit ? "Draw a digit to see the answer" : "Give it an image to see the answer";
  const wipe = drawingPad($("canvas"), $("cursor"), (pixels, isDrawing) =>
    pixels ? predictAndShow(pixels, "the drawing", isDrawing) : interrupt(hint),
  );
  home = preparation.digit ? "pad" : "invitation";
  if (preparation.digit) $("about").textContent = "A neural network that reads handwriting.";
  document.body.classList.toggle("reads-digits", preparation.digit);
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
  interrupt(hint);
}

$("choose").onclick = $("invitation").onclick = () => $("file").click();
$("camera").onclick = () => ($("video").srcObject ? stopFilming() : film());
$("cancel").onclick = () => {
  if ($("video").srcObject) display(home);
  stopList();
  interrupt("Stopped. Give it another image.");
};
$("preview").onerror = () => display(home);
$("file").onchange = () => {
  if ($("file").files.length) addToList([...$("file").files], open);
  $("file").value = ""; // so that the same file can be chosen again
};
document.onpaste = (event) => receive(event, event.clipboardData);
document.ondrop = (event) => receive(event, event.dataTransfer);
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
loading.then(start, (error) => {
  hasFailedToLoad = true;
  stopList();
  interrupt(error.message, true);
});
