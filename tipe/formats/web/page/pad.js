// A canvas to draw on with a mouse, a finger or the keyboard. It is always black on white; CSS may invert it.

const PEN = 18;
const KEY_STEP = 14;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** Calls `changed(pixels, isDrawing)` after each mark, with null once it is wiped. Returns what wipes it. */
export function drawingPad(canvas, cursor, changed) {
  const context = canvas.getContext("2d", { willReadFrequently: true });
  const pixels = () => context.getImageData(0, 0, canvas.width, canvas.height);
  let place = [canvas.width / 2, canvas.height / 2];
  let isDown = false;
  Object.assign(context, { lineWidth: PEN, lineCap: "round", fillStyle: "white" });
  context.fillRect(0, 0, canvas.width, canvas.height);

  function move(to) {
    if (isDown) {
      context.beginPath();
      context.moveTo(...place);
      context.lineTo(to[0] + 0.01, to[1]); // a line of no length would leave no dot
      context.stroke();
      changed(pixels(), true);
    }
    place = to;
    cursor.style.left = `${(100 * to[0]) / canvas.width}%`;
    cursor.style.top = `${(100 * to[1]) / canvas.height}%`;
  }

  function press(down) {
    if (isDown && !down) changed(pixels(), false);
    isDown = down;
    cursor.classList.toggle("down", down);
    move(place);
  }

  function wipe() {
    press(false);
    context.fillRect(0, 0, canvas.width, canvas.height);
    changed(null, false);
  }

  function follow(event) {
    const box = canvas.getBoundingClientRect();
    move([event.clientX - box.left, event.clientY - box.top].map((x) => (x * canvas.width) / box.width));
  }

  canvas.onpointerdown = (event) => {
    if (!event.isPrimary || event.button) return;
    canvas.setPointerCapture(event.pointerId);
    press(false);
    follow(event);
    press(true);
  };
  canvas.onpointermove = (event) => event.isPrimary && canvas.hasPointerCapture(event.pointerId) && follow(event);
  canvas.onlostpointercapture = canvas.onblur = () => press(false);
  canvas.onkeydown = (event) => {
    const arrow = ARROWS[event.key];
    if (arrow) move(place.map((x, axis) => Math.min(Math.max(x + KEY_STEP * arrow[axis], 0), canvas.width)));
    else if (event.key === " ") press(!isDown);
    else if (event.key === "Delete" || event.key === "Backspace") wipe();
    else return;
    event.preventDefault();
  };
  return wipe;
}
