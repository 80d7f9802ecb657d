// The images of the next message. Each is a data: URL, which goes nowhere but to the server.

import { element } from "./dom.js";

export function readImage(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

export function contentOf(images, text) {
  if (images.length === 0) return text;
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
}

export const thumbnail = (src) => Object.assign(element("img", "thumbnail"), { src, alt: "An image" });

/** Gives the nodes that show a message's content. */
export function shown(content) {
  if (typeof content === "string") return [content];
  return content.map((part) => part.text ?? thumbnail(part.image_url.url));
}
