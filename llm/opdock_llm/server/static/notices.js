// The two lines above the composer: one for the state of the connection, and one for all else.

import { button, byId } from "./dom.js";

/** No text clears the line. `actions` maps a button's label to what it does. */
function show(id, text, actions = {}) {
  const buttons = Object.entries(actions).map(([label, action]) => button(label, action));
  const line = byId(id);
  // A screen reader would announce the same text again.
  if (buttons.length || line.textContent !== text) line.replaceChildren(text, ...buttons);
}

export const showConnection = (text = "", actions) => show("connection", text, actions);
export const showNotice = (text = "", actions) => show("notice", text, actions);
