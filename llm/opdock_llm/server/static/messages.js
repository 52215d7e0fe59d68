// How one message looks.

import { button, copyButton, element } from "./dom.js";
import { Markdown } from "./markdown.js";

const ENDINGS = {
  length: "The reply reached the limit on its length.",
  stopped: "Stopped.",
  interrupted: "The page was left before this reply ended.",
};

export function userView({ content, images }, onEdit) {
  const picture = ({ url }) =>
    url
      ? element("img", { src: url, alt: "An attached image" })
      : element("p", { className: "note" }, "An image was not kept.");
  return element(
    "article",
    { className: "user", ariaLabel: "You" },
    element("div", { className: "images" }, ...images.map(picture)),
    element("div", { className: "text", dir: "auto" }, content),
    button("Edit", onEdit, "edit"),
  );
}

/** A reply, which may still be growing. */
export class ReplyView {
  #summary = element("summary");
  #thought = new GrowingText();
  #folded = element("details", { className: "thought" }, this.#summary, this.#thought.node);
  #answer = new GrowingText();
  #note = element("p", { className: "note" });
  #error = element("p", { className: "error", role: "alert" });
  #speed = element("span", { className: "speed" });
  #reply;
  #copy;

  constructor(reply, onRetry) {
    this.#reply = reply;
    this.#copy = copyButton(() => reply.content);
    const controls = [this.#copy, button("Retry", onRetry, "retry"), this.#speed];
    this.node = element(
      "article",
      { className: "assistant", ariaLabel: "The model" },
      ...[this.#folded, this.#answer.node, this.#note, this.#error],
      element("div", { className: "controls" }, ...controls),
    );
  }

  /** Shows what has come so far. Until something has, it shows `waiting`. */
  update(waiting) {
    const { thought, content, timings } = this.#reply;
    this.#thought.update(thought);
    this.#answer.update(content);
    this.#folded.hidden = !thought;
    this.#copy.hidden = !content;
    this.#summary.textContent = content ? "Thoughts" : "Thinking…";
    this.#note.textContent = thought || content ? "" : waiting;
    this.#speed.textContent = speed(timings);
  }

  end() {
    const { content, ending, error } = this.#reply;
    this.update("");
    this.#thought.end();
    this.#answer.end();
    this.#summary.textContent = "Thoughts";
    this.#note.textContent = ENDINGS[ending] ?? (content || error ? "" : "The reply is empty.");
    this.#error.textContent = error ?? "";
  }
}

class GrowingText {
  node = element("div", { className: "markdown" });
  #markdown = new Markdown(this.node);
  #shown = 0;

  update(text) {
    this.#markdown.push(text.slice(this.#shown));
    this.#shown = text.length;
  }

  end() {
    this.#markdown.end();
  }
}

function speed(timings) {
  const { predicted_n: count, predicted_per_second: rate } = timings ?? {};
  if (!count || !Number.isFinite(rate)) return "";
  return `${count.toLocaleString()} token${count === 1 ? "" : "s"} · ${rate.toFixed(1)} tokens/s`;
}
