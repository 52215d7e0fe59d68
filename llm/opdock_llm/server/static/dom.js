// Builds nodes. A string always becomes text, and never HTML.

const COPIED_MS = 1500;

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, onclick, className = "") {
  return element("button", { type: "button", onclick, className }, label);
}

/** A button that copies what `read` gives at the time. */
export function copyButton(read) {
  const node = button("Copy", async () => {
    node.textContent = (await copy(read())) ? "Copied" : "Not copied";
    node.focus();
    setTimeout(() => (node.textContent = "Copy"), COPIED_MS);
  });
  return node;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP from another machine, a page has only the older way.
    const field = document.body.appendChild(element("textarea", { value: text, readOnly: true }));
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    return copied;
  }
}
