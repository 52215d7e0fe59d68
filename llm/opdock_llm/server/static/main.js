// The chat, and what each control does to it.

import { isLoaded } from "./api.js";
import { Composer } from "./composer.js";
import { byId } from "./dom.js";
import { ReplyView, userView } from "./messages.js";
import { ModelPicker } from "./model-picker.js";
import { showNotice } from "./notices.js";
import { fillReply, newReply } from "./replying.js";
import * as store from "./store.js";

/** A reader who has scrolled further from the end than this is left there as the reply grows. */
const NEAR_END_PIXELS = 48;

const [log, scroller] = [byId("messages"), byId("scroller")];
const composer = new Composer({ onSend: send, onStop: stop });
const picker = new ModelPicker({
  onChoice: save,
  onVision: (sees) => (composer.seesImages = sees),
});

let messages = [];
/** The AbortController of the reply that is coming, or null. */
let running = null;
/** False while the storage has a chat that cannot be read, which only "New chat" may replace. */
let maySave = true;

function send(message) {
  if (maySave) showNotice();
  keepImages([message]);
  messages.push(message);
  log.append(viewOf(message));
  answer();
}

function stop() {
  running?.abort();
}

function retry() {
  takeLast();
  composer.focus();
  answer();
}

function edit() {
  takeLast();
  const message = takeLast();
  dropImages([message]);
  composer.restore(message);
  save();
}

function takeLast() {
  log.lastElementChild.remove();
  return messages.pop();
}

function newChat() {
  const previous = messages;
  const undo = () => {
    showNotice();
    keepImages(previous);
    show(previous);
    save();
    composer.focus();
  };
  stop();
  dropImages(previous);
  maySave = true;
  showNotice(...(previous.length ? ["The chat was cleared.", { Undo: undo }] : []));
  show([]);
  save();
  composer.focus();
}

async function answer() {
  const history = [...messages];
  const reply = newReply();
  const view = new ReplyView(reply, retry);
  let waiting = isLoaded(picker.model) ? "Reading…" : "The model is loading…";
  let frame = null;
  const drawSoon = () => {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      followingTheEnd(() => view.update(waiting));
    });
  };
  setRunning(new AbortController());
  messages.push(reply);
  view.update(waiting);
  log.append(view.node);
  scrollToEnd();
  save();
  await fillReply(reply, history, {
    model: picker.id,
    signal: running.signal,
    onChunk: drawSoon,
    onLoading: () => {
      waiting = "The model is loading…";
      drawSoon();
    },
  });
  cancelAnimationFrame(frame);
  followingTheEnd(() => view.end());
  setRunning(null);
  save();
  if (!reply.error) picker.refresh(); // A router may have loaded this model, and unloaded another.
}

function setRunning(controller) {
  running = controller;
  composer.busy = Boolean(controller);
  log.setAttribute("aria-busy", Boolean(controller));
}

function viewOf(message) {
  if (message.role === "user") return userView(message, edit);
  const view = new ReplyView(message, retry);
  view.end();
  return view.node;
}

function show(chat) {
  messages = chat;
  log.replaceChildren(...chat.map(viewOf));
  scrollToEnd();
}

function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
}

function followingTheEnd(change) {
  const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  change();
  if (below < NEAR_END_PIXELS) scrollToEnd();
}

async function load() {
  try {
    const chat = await store.loadChat();
    if (running) return;
    show(chat.messages);
    picker.choose(chat.model);
  } catch (error) {
    maySave = false;
    showNotice(`The saved chat cannot be read: ${error.message}. New chat replaces it.`);
  }
}

function save() {
  try {
    if (maySave) store.saveChat({ model: picker.id, messages });
  } catch {
    showNotice("This browser's storage is full or off, so the latest messages are not saved.");
  }
}

function keepImages(chat) {
  const warning = "This browser could not save an image, so a reload will keep only the text.";
  store.saveImages(imagesOf(chat)).catch(() => showNotice(warning));
}

function dropImages(chat) {
  store.deleteImages(imagesOf(chat)).catch(console.warn);
}

function imagesOf(chat) {
  return chat.flatMap(({ images }) => images ?? []);
}

byId("new-chat").onclick = newChat;
addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && stop());
// Leaving the page breaks the connection, which must not be stored as a failure of the server.
addEventListener("beforeunload", stop);
document.addEventListener("visibilitychange", () => running && save());
store.onChangeInAnotherTab(load);
composer.busy = true; // A message that was sent now would replace the stored chat.
await load();
composer.busy = false;
await picker.refresh();
