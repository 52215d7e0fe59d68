// The Markdown within one line: code, emphasis and links. It takes time linear in the line.

import { element } from "./dom.js";

const SAFE_SCHEMES = ["http:", "https:", "mailto:"];
/** With this many marks open, a further one is plain text. That bounds the depth of the nodes. */
const MAX_OPEN = 16;

// A backslash before a bracket is kept, since models write LaTeX's \( and \[ far more often.
const TOKEN = /\\[\\`*_~|#<>!.+-]|`+|\*+|_+|~+|!?\[|\]|<?https?:\/\/[^\s<>[\]"`*]+>?/g;
const DESTINATION = /\(((?:[^\s()]|\([^\s()]*\))*)(?: "[^"]*")?\)/y;
const WORD = /[\p{L}\p{N}]/u;

export function renderInline(text) {
  return new InlineParser(text).parse();
}

class InlineParser {
  #text;
  #at = 0;
  /** The marks that are not closed yet, each with the nodes that follow it. The first has none. */
  #open = [{ mark: "", nodes: new DocumentFragment() }];
  /** For each length, where the runs of so many backticks start, the last one first. */
  #backticks = new Map();

  constructor(text) {
    this.#text = text;
    for (const run of [...text.matchAll(/`+/g)].reverse()) {
      if (!this.#backticks.has(run[0].length)) this.#backticks.set(run[0].length, []);
      this.#backticks.get(run[0].length).push(run.index);
    }
  }

  parse() {
    while (this.#at < this.#text.length) {
      TOKEN.lastIndex = this.#at;
      const found = TOKEN.exec(this.#text);
      this.#add(this.#text.slice(this.#at, found?.index));
      if (!found) break;
      this.#at = found.index + found[0].length;
      this.#read(found[0]);
    }
    this.#abandonAfter(0);
    return this.#open[0].nodes;
  }

  #read(token) {
    if (token[0] === "\\") this.#add(token[1]);
    else if (token[0] === "`") this.#code(token);
    else if ("*_~".includes(token[0])) this.#emphasis(token);
    else if (token.endsWith("[")) this.#push(token);
    else if (token === "]") this.#closeBracket();
    else this.#address(token);
  }

  #add(node) {
    if (node) this.#open.at(-1).nodes.append(node);
  }

  #push(mark) {
    if (this.#open.length > MAX_OPEN) this.#add(mark);
    else this.#open.push({ mark, nodes: new DocumentFragment() });
  }

  /** Turns the open marks after that index back into text. */
  #abandonAfter(index) {
    while (this.#open.length > index + 1) {
      const { mark, nodes } = this.#open.pop();
      this.#add(mark);
      this.#add(nodes);
    }
  }

  #code(run) {
    const starts = this.#backticks.get(run.length) ?? [];
    while (starts.at(-1) < this.#at) starts.pop();
    if (!starts.length) return this.#add(run);
    const code = this.#text.slice(this.#at, starts.at(-1));
    this.#add(element("code", {}, code.trim() || code));
    this.#at = starts.pop() + run.length;
  }

  #emphasis(run) {
    const before = this.#text[this.#at - run.length - 1] ?? " ";
    const after = this.#text[this.#at] ?? " ";
    if (run[0] === "~" ? run.length !== 2 : run.length > 3) return this.#add(run);
    const opens = /\S/.test(after) && !(run[0] === "_" && WORD.test(before));
    const closes = /\S/.test(before) && !(run[0] === "_" && WORD.test(after));
    while (run && closes) {
      const index = this.#open.findLastIndex(({ mark }) => mark[0] === run[0]);
      const opener = this.#open[index];
      // As in CommonMark, the middle stars of **a*b*c** do not close the outer ones.
      if (!opener || (opens && opener.mark.length + run.length === 3)) break;
      const used = Math.min(run.length, opener.mark.length, 2);
      this.#abandonAfter(index);
      this.#open.pop();
      if (opener.mark.length > used) this.#push(opener.mark.slice(used));
      this.#add(element(run[0] === "~" ? "del" : used === 2 ? "strong" : "em", {}, opener.nodes));
      run = run.slice(used);
    }
    if (run && opens) this.#push(run);
    else this.#add(run);
  }

  /** An image becomes a link too, so that no text can make the browser fetch anything. */
  #closeBracket() {
    const index = this.#openBracket();
    if (index < 0) return this.#add("]");
    DESTINATION.lastIndex = this.#at;
    const found = DESTINATION.exec(this.#text);
    if (!found || !isSafe(found[1])) {
      this.#abandonAfter(index - 1);
      return this.#add("]");
    }
    this.#abandonAfter(index);
    const { nodes } = this.#open.pop();
    this.#add(link(found[1], nodes.hasChildNodes() ? nodes : found[1]));
    this.#at += found[0].length;
  }

  #openBracket() {
    return this.#open.findLastIndex(({ mark }) => mark.endsWith("["));
  }

  /** A bare address, or one in angle brackets. */
  #address(token) {
    const bracketed = token.startsWith("<") && token.endsWith(">");
    const url = bracketed ? token.slice(1, -1) : withoutPunctuation(token);
    if (this.#openBracket() >= 0 || !isSafe(url)) return this.#add(token);
    this.#add(link(url, url));
    if (!bracketed) this.#at -= token.length - url.length;
  }
}

function withoutPunctuation(address) {
  const trailing = address.includes("(") ? ".,:;!?'_~>" : ".,:;!?'_~>)";
  let end = address.length;
  while (trailing.includes(address[end - 1])) end--;
  return address.slice(0, end);
}

function isSafe(url) {
  return URL.canParse(url) && SAFE_SCHEMES.includes(new URL(url).protocol);
}

function link(href, label) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
