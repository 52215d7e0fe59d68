// Keeps the chat over a reload.
//
// Its text is in localStorage, which can still be written while the page is being left. Images
// would soon fill that, so they are in IndexedDB, and a chat opens even if they are gone.
//
// A message is {role, content, images} from the user, or {role, content, thought, timings, ending,
// error} from the assistant. An image is {id, url} in memory, and only its id in the stored chat.

const ITEM = "opdock.chat";
const FORMAT = "opdock-chat";
const VERSION = 1;
const IMAGES = "images";

/** The stored chat, as {model, messages}. It throws if that is damaged, or of a later version. */
export async function loadChat() {
  const text = localStorage.getItem(ITEM);
  if (text === null) return { model: null, messages: [] };
  const { format, version, model, messages } = JSON.parse(text);
  if (format !== FORMAT || version !== VERSION || !messages.every(isMessage)) {
    throw new Error(`it is not ${FORMAT} ${VERSION}`);
  }
  for (const message of messages.filter(({ role }) => role === "user")) {
    message.images = await Promise.all(message.images.map(loadImage));
  }
  return { model, messages };
}

/** It throws if the storage is full or forbidden. The chat that was stored before then stays. */
export function saveChat({ model, messages }) {
  const stored = messages.map((each) => ({ ...each, images: each.images?.map(({ id }) => id) }));
  const chat = { format: FORMAT, version: VERSION, model, messages: stored };
  localStorage.setItem(ITEM, JSON.stringify(chat));
}

export function onChangeInAnotherTab(listener) {
  addEventListener("storage", ({ key }) => key === ITEM && listener());
}

export async function saveImages(images) {
  if (images.length) await transact((store) => images.map(({ id, url }) => store.put(url, id)));
}

export async function deleteImages(images) {
  if (images.length) await transact((store) => images.map(({ id }) => store.delete(id)));
}

async function loadImage(id) {
  const request = await transact((store) => store.get(id), "readonly").catch(() => null);
  return { id, url: request?.result ?? null };
}

function isMessage({ role, content, images, thought }) {
  const whole = role === "user" ? Array.isArray(images) : typeof thought === "string";
  return whole && typeof content === "string";
}

let database = null;

/** Gives what `use` returns, once its transaction has completed. */
async function transact(use, mode = "readwrite") {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("opdock", VERSION);
    opening.onupgradeneeded = () => opening.result.createObjectStore(IMAGES);
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = (await database).transaction(IMAGES, mode);
  const result = use(transaction.objectStore(IMAGES));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
  });
}
