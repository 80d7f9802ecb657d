// The page: shows the current mode, and takes what is typed and pressed to it.

import { useKey } from "./api.js";
import { byId, element } from "./dom.js";
import { goTo, place } from "./follow.js";
import { readImage, thumbnail } from "./images.js";
import { watchTokens } from "./inspector.js";
import { keep, kept } from "./kept.js";
import { Mode } from "./mode.js";
import { dropRepeatedPresses } from "./presses.js";
import { legend } from "./probability.js";
import { explain } from "./refusals.js";
import { connect } from "./server.js";

const [draft, error, send, stop, unlock] = ["draft", "error", "send", "stop", "unlock"].map(byId);
const [chat, completion] = ["chat", "completion"].map((name) => new Mode(name, show));
let mode = kept("mode") === completion.name ? completion : chat;

function show() {
  const { name, isChat, isRunning } = mode;
  byId("modes").querySelector(`[value=${name}]`).checked = true;
  byId("chat").hidden = byId("system-group").hidden = !isChat;
  byId("completion").hidden = isChat;
  draft.ariaLabel = isChat ? "Message" : "Prompt";
  draft.placeholder = isChat ? "Write a message" : "Write the start of a text";
  // Setting them anew would end an input method's composition, and have the error read out again.
  if (draft.value !== mode.draft) draft.value = mode.draft;
  if (error.textContent !== mode.error) error.textContent = mode.error;
  byId("attach").disabled = !isChat;
  byId("images").replaceChildren(...mode.images.map(removable));

  // Stop never takes Send's place or hands it the focus, so a second press cannot undo the first.
  send.textContent = isChat ? "Send" : "Continue";
  send.ariaDisabled = String(isRunning);
  if (!isRunning && document.activeElement === stop) byId("scroller").focus();
  stop.hidden = !isRunning;
  document.body.classList.toggle("running", isRunning);
}

function removable(url, index) {
  const button = element("button", "quiet", thumbnail(url));
  button.ariaLabel = button.title = "Remove this image";
  button.onclick = () => {
    chat.images.splice(index, 1);
    show();
    draft.focus();
  };
  return button;
}

async function attach(files) {
  try {
    const urls = await Promise.all(files.map(readImage));
    chat.images.push(...urls);
    show();
    draft.focus();
  } catch (failure) {
    chat.report(failure);
  }
}

function switchTo(other) {
  mode.place = place();
  mode = other;
  keep("mode", mode.name);
  show();
  goTo(mode.place);
}

async function start() {
  const { canChat } = await connect();
  if (!canChat && !chat.draft && !chat.isRunning) switchTo(completion);
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (mode.isRunning) return;
  mode.send();
  goTo(Infinity);
};

draft.oninput = () => (mode.draft = draft.value);

draft.onkeydown = (event) => {
  // A phone's keyboard has no Shift+Enter, and an input method takes Enter for itself.
  const isNewLine = event.shiftKey || matchMedia("(pointer: coarse)").matches;
  const isComposing = event.isComposing || event.keyCode === 229; // Safari gives only the code
  if (event.key !== "Enter" || isComposing || isNewLine) return;
  event.preventDefault();
  if (!event.repeat) byId("composer").requestSubmit();
};

draft.onpaste = (event) => {
  const files = [...event.clipboardData.files].filter(({ type }) => type.startsWith("image/"));
  if (files.length > 0 && mode.isChat && !byId("attach").hidden) attach(files);
};

byId("attach").onclick = () => byId("files").click();

byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = ""; // so that the same file can be chosen again
};

stop.onclick = () => mode.stop();

byId("clear").onclick = () => {
  mode.clear();
  draft.focus();
};

unlock.onsubmit = async (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  try {
    await start();
    byId("key").value = byId("key-error").textContent = chat.error = completion.error = "";
    show();
    unlock.close();
  } catch (refusal) {
    byId("key-error").textContent = refusal.status === 401 ? "That is not this server’s key." : explain(refusal);
    byId("key").select();
  }
};

byId("modes").onchange = ({ target }) => switchTo(target.value === chat.name ? chat : completion);
byId("legend").append(...legend());
watchTokens(byId("scroller"));
dropRepeatedPresses();
if (draft.value) mode.draft = draft.value; // typed while the scripts were loading
show();
start().catch((refusal) => mode.report(refusal));
