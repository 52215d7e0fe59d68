// The form in which the user writes a message and attaches images.

import { button, byId, element } from "./dom.js";
import { readImage } from "./images.js";
import { showNotice } from "./notices.js";

const MAX_IMAGES = 8;

export class Composer {
  #form = byId("composer");
  #prompt = byId("prompt");
  #images = [];
  /** Settles when the files that were attached so far have been read. */
  #reading = Promise.resolve();

  constructor({ onSend, onStop }) {
    this.#form.onsubmit = async (event) => {
      event.preventDefault();
      await this.#reading;
      const message = { role: "user", content: this.#prompt.value, images: this.#images };
      if (byId("send").hidden || !(message.content.trim() || message.images.length)) return;
      this.#fill("", []);
      onSend(message);
    };
    this.#prompt.oninput = () => this.#fitToText();
    this.#prompt.onkeydown = (event) => {
      if (!sends(event)) return;
      event.preventDefault();
      this.#form.requestSubmit();
    };
    byId("stop").onclick = onStop;
    this.#takeFiles();
  }

  set busy(busy) {
    const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
    byId("send").hidden = busy;
    byId("stop").hidden = !busy;
    if (hadFocus) this.focus();
  }

  set seesImages(sees) {
    byId("attach").hidden = !sees;
  }

  /** On a touch screen that would bring up the keyboard, over the reply. */
  focus() {
    if (!isTouchScreen()) this.#prompt.focus();
  }

  /** Puts a message back, before anything that has been written since. */
  restore({ content, images }) {
    const text = [content, this.#prompt.value].filter(Boolean).join("\n\n");
    this.#fill(text, [...images.filter(({ url }) => url), ...this.#images]);
    this.#prompt.focus();
  }

  #takeFiles() {
    const input = byId("files");
    const take = (event, files) => {
      if (!files.length) return;
      event.preventDefault();
      for (const file of files) this.#reading = this.#reading.then(() => this.#attach(file));
    };
    byId("attach").onclick = () => input.click();
    input.onchange = (event) => {
      take(event, input.files);
      input.value = "";
    };
    document.onpaste = (event) => {
      // An office program's text comes with a picture of itself, and a copied file with its name.
      const { types, files } = event.clipboardData;
      if (!(types.includes("text/plain") && types.includes("text/html"))) take(event, files);
    };
    document.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
    document.ondrop = (event) => take(event, event.dataTransfer.files);
  }

  async #attach(file) {
    if (byId("attach").hidden) return showNotice("This model does not take images.");
    if (this.#images.length >= MAX_IMAGES) {
      return showNotice(`A message may have ${MAX_IMAGES} images.`);
    }
    const image = await readImage(file).catch(() => null);
    if (image) this.#showImages([...this.#images, image]);
    else showNotice(`${file.name} is not an image that this browser can read.`);
  }

  #fill(text, images) {
    this.#prompt.value = text;
    this.#fitToText();
    this.#showImages(images);
  }

  #showImages(images) {
    this.#images = images;
    const thumbnails = images.map((image, at) =>
      button(element("img", { src: image.url, alt: `Remove image ${at + 1}` }), () => {
        this.#showImages(images.filter((other) => other !== image));
        this.focus();
      }),
    );
    byId("attachments").replaceChildren(...thumbnails);
  }

  #fitToText() {
    this.#prompt.style.height = "auto";
    this.#prompt.style.height = `${this.#prompt.scrollHeight}px`;
  }
}

function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

/** Enter sends, except with Shift, or where it accepts an input method's suggestion. */
function sends({ key, keyCode, shiftKey, isComposing }) {
  const composing = isComposing || keyCode === 229; // Safari says so only by this code.
  return key === "Enter" && !shiftKey && !composing && !isTouchScreen();
}
