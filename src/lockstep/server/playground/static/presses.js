// One gesture is one action. A button may change or move under the pointer, so a second click is dropped.

const BUTTON = "button, summary";

export function dropRepeatedPresses() {
  let beganOnButton = false;
  const drop = (event) => {
    event.preventDefault();
    event.stopPropagation();
  };
  const onClick = (event) => {
    if (event.detail === 1) beganOnButton = event.target.closest(BUTTON) !== null;
    else if (event.detail > 1 && beganOnButton) drop(event);
  };
  for (const type of ["mousedown", "click"]) addEventListener(type, onClick, true);
  addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.target.matches(BUTTON) && drop(event), true);
}
