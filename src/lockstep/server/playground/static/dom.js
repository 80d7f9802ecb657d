// Building the page. Text only ever enters it as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
