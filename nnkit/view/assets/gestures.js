// What a mouse, a wheel and fingers do to a picture.

const WOBBLE = 5; // pixels that a pointer may travel and still click
const DOUBLE_TAP = { pixels: 30, milliseconds: 400 };

function distance(a, b) {
  return Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
}

function zoomAt(camera, factor, clientX, clientY) {
  const { x, y } = camera.canvas.getBoundingClientRect();
  camera.zoom(factor, clientX - x, clientY - y);
}

// One pointer pans, and two pinch.
export function followPointers(camera) {
  const { canvas } = camera;
  const held = new Map();
  let dragging = false;
  canvas.addEventListener("pointerdown", (event) => {
    if (event.isPrimary) held.clear();
    if (event.button === 0) held.set(event.pointerId, event);
    dragging = held.size > 1;
  });
  canvas.addEventListener("pointermove", (event) => {
    const last = held.get(event.pointerId);
    if (!last || !event.buttons || (!dragging && distance(last, event) < WOBBLE)) return;
    dragging = true;
    canvas.setPointerCapture(event.pointerId);
    held.set(event.pointerId, event);
    camera.pan((event.clientX - last.clientX) / held.size, (event.clientY - last.clientY) / held.size, 0.6);
    const other = [...held.values()].find((pointer) => pointer !== event);
    if (other && distance(last, other)) {
      const middle = [(event.clientX + other.clientX) / 2, (event.clientY + other.clientY) / 2];
      zoomAt(camera, distance(event, other) / distance(last, other), ...middle);
    }
  });
  for (const type of ["pointerup", "pointercancel"]) {
    canvas.addEventListener(type, (event) => held.delete(event.pointerId));
  }
  canvas.addEventListener("click", (event) => dragging && event.stopImmediatePropagation());
}

// The wheel scrolls the page until the picture has been clicked, and again once the picture is at its end.
export function followWheel(camera) {
  const { canvas } = camera;
  const roll = (event) => {
    if (event.ctrlKey || event.metaKey) {
      event.preventDefault();
      const turn = Math.max(-30, Math.min(30, event.deltaY));
      zoomAt(camera, Math.exp(-turn / 120), event.clientX, event.clientY);
      return;
    }
    const hasPageToItself = canvas.closest(".nk-report")?.clientHeight <= innerHeight;
    const isMine = hasPageToItself || canvas.closest(".nk-viewer").matches(":focus-within");
    if (isMine && camera.pan(-event.deltaX, -event.deltaY)) event.preventDefault();
  };
  canvas.addEventListener("wheel", roll, { passive: false });
}

// A first click may open the details under the pointer, so the second is caught anywhere on the stage.
export function followClicks(stage, canvas, onClick, onDoubleClick) {
  let first = null;
  let isTouch = false;
  const isSecond = (event) => {
    if (!first || distance(first, event) > DOUBLE_TAP.pixels) return false;
    return isTouch ? event.timeStamp - first.timeStamp < DOUBLE_TAP.milliseconds : event.detail === 2;
  };
  const catchSecond = (event) => {
    const second = isSecond(event);
    first = null;
    if (!second) return;
    event.preventDefault();
    event.stopPropagation();
    onDoubleClick();
  };
  stage.addEventListener("pointerdown", (event) => {
    isTouch = event.pointerType === "touch";
  });
  stage.addEventListener("mousedown", (event) => isSecond(event) && event.preventDefault(), true);
  stage.addEventListener("click", catchSecond, true);
  canvas.addEventListener("click", (event) => {
    first = event;
    onClick(event);
  });
}
