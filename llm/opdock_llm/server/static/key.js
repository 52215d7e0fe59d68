// The API key, and the dialog that asks for it. It lasts as long as the tab, unless the user asks.

import { byId } from "./dom.js";

const ITEM = "opdock.key";

let key = ifStorageWorks(() => sessionStorage.getItem(ITEM) ?? localStorage.getItem(ITEM));
/** The outcome of the open dialog, which all waiting requests share. */
let asking = null;

export function authorization() {
  if (!key) return {};
  // A header holds bytes, and the server compares them with the key's UTF-8.
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

/** Resolves to whether the user gave a key. */
export function askForKey() {
  asking ??= ask().finally(() => (asking = null));
  return asking;
}

async function ask() {
  const [dialog, field] = [byId("key-dialog"), byId("key")];
  byId("key-problem").hidden = !key;
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  key = dialog.returnValue === "ok" ? field.value.trim() : "";
  field.value = "";
  ifStorageWorks(() => {
    for (const storage of [localStorage, sessionStorage]) storage.removeItem(ITEM);
    if (key) (byId("remember-key").checked ? localStorage : sessionStorage).setItem(ITEM, key);
  });
  return Boolean(key);
}

/** A browser may forbid storage. The key then lasts until the page is left. */
function ifStorageWorks(use) {
  try {
    return use();
  } catch {
    return null;
  }
}
