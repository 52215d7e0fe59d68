// Streams Markdown into an element, in time linear in the text.
//
// Each line is rendered once, when it ends. Until then it has a preview, which only adds nodes, and
// so is undone by removing them.

import { copyButton, element } from "./dom.js";
import { renderInline } from "./inline.js";

const MAX_DEPTH = 12;
const MAX_COLUMNS = 64;
const TAB = 4;
/** A longer line's preview is parsed again only when the line has grown by a quarter. */
const SHORT_LINE = 2000;

const FENCE = /^(?:`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^(#{1,6})(?: +|$)/;
const RULE = /^(?:-{3,}|\*{3,}|_{3,})$/;
const ITEM = /^(?:[-*+]|(\d{1,9})[.)])(?: +|$)/;
const QUOTE = /^ {0,3}> ?/;
const RIGHT_TO_LEFT = /^\P{L}*[\p{Script=Arabic}\p{Script=Hebrew}]/u;

export class Markdown {
  #root;
  /** The open quotes and list items, outermost first. */
  #containers = [];
  /** The open paragraph, code block or table, or null. */
  #leaf = null;
  #line = "";
  /** What the unfinished line's preview has added, and the state before it. Or null. */
  #preview = null;

  constructor(root) {
    this.#root = root;
  }

  push(text) {
    const pieces = text.replaceAll("\r", "").split("\n");
    const unfinished = pieces.pop();
    for (const piece of pieces) {
      this.#undoPreview();
      this.#addLine(this.#line + piece);
      this.#line = "";
    }
    if (unfinished) this.#extendLine(unfinished);
  }

  end() {
    if (this.#line) this.push("\n");
  }

  #extendLine(text) {
    this.#line += text;
    const { length } = this.#line;
    if (this.#preview?.last && length > SHORT_LINE && length < 1.25 * this.#preview.length) {
      this.#append(this.#preview.last, new Text(text));
      return;
    }
    this.#undoPreview();
    this.#preview = { containers: this.#containers, leaf: this.#leaf, length, nodes: [] };
    this.#addLine(this.#line);
  }

  #undoPreview() {
    if (!this.#preview) return;
    for (const node of this.#preview.nodes) node.remove();
    this.#containers = this.#preview.containers;
    this.#leaf = this.#preview.leaf;
    this.#preview = null;
  }

  #append(parent, node) {
    if (this.#preview) {
      this.#preview.nodes.push(node);
      this.#preview.last = parent;
    }
    return parent.appendChild(node);
  }

  get #parent() {
    return this.#containers.at(-1)?.node ?? this.#root;
  }

  #addLine(whole) {
    const [rest, continued] = this.#continued(whole);
    const closed = this.#containers[continued];
    if (closed) {
      this.#containers = this.#containers.slice(0, continued);
      this.#leaf = null;
    }
    if (this.#leaf?.kind === "code") this.#addCode(rest);
    else this.#addLeaf(this.#openContainers(rest, closed));
  }

  /** The line without the marks of the containers that it continues, and how many those are. */
  #continued(line) {
    for (const [count, container] of this.#containers.entries()) {
      if (container.kind === "quote") {
        if (!QUOTE.test(line)) return [line, count];
        line = line.replace(QUOTE, "");
      } else {
        // Models often indent less than CommonMark asks, and code not at all.
        const within = indentOf(line) >= container.least || this.#leaf?.kind === "code";
        if (!within && line.trim()) return [line, count];
        line = outdented(line, container.indent);
      }
    }
    return [line, this.#containers.length];
  }

  /** Opens the quotes and items that start the line. An item may join the list of `closed`. */
  #openContainers(line, closed) {
    while (this.#containers.length < MAX_DEPTH) {
      const text = line.trimStart();
      const item = !isRule(text) && ITEM.exec(text);
      const mark = item || QUOTE.exec(text);
      if (!mark) break;
      const container = item ? this.#openItem(item, indentOf(line), closed) : this.#openQuote();
      this.#containers = [...this.#containers, container];
      this.#leaf = closed = null;
      line = text.slice(mark[0].length);
    }
    return line;
  }

  #openQuote() {
    return { kind: "quote", node: this.#append(this.#parent, element("blockquote")) };
  }

  #openItem({ 0: mark, 1: number, input: text }, indent, previous) {
    const kind = number ? "ol" : "ul";
    // With dir="auto", Chromium takes time quadratic in the number of items.
    const dir = RIGHT_TO_LEFT.test(text) ? "rtl" : "ltr";
    const list =
      previous?.kind === kind
        ? previous.node.parentNode
        : this.#append(this.#parent, element(kind, { start: Number(number ?? 1), dir }));
    const node = this.#append(list, element("li"));
    return { kind, node, indent: indent + mark.length, least: indent + 2 };
  }

  #addLeaf(line) {
    const text = line.trim();
    const heading = HEADING.exec(text);
    const fence = FENCE.exec(text);
    if (fence) return this.#openCode(fence[0], text.slice(fence[0].length), indentOf(line));
    if (heading) {
      const node = this.#append(this.#parent, element(`h${heading[1].length}`));
      this.#addText(node, line.trimStart().slice(heading[0].length));
    } else if (isRule(text)) {
      this.#append(this.#parent, element("hr"));
    } else if (this.#leaf?.kind === "table" && text.includes("|")) {
      return this.#append(this.#leaf.node, row("td", text, this.#leaf.alignments));
    } else if (text) {
      return this.#openTable(text) || this.#addToParagraph(line.trimStart());
    }
    this.#leaf = null;
  }

  #addText(parent, text) {
    return this.#append(parent, element("span", {}, renderInline(text)));
  }

  #addToParagraph(text) {
    const open = this.#leaf?.kind === "paragraph" && this.#leaf.node;
    const node = open || this.#append(this.#parent, element("p"));
    const lineBreak = open && this.#append(node, element("br"));
    this.#leaf = { kind: "paragraph", node, text, lineBreak, span: this.#addText(node, text) };
  }

  #openCode(fence, info, indent) {
    const code = element("code");
    const copy = copyButton(() => code.textContent);
    const bar = element("div", { className: "controls" }, element("span", {}, info.trim()), copy);
    const block = element("div", { className: "code" }, bar, element("pre", {}, code));
    this.#append(this.#parent, block);
    this.#leaf = { kind: "code", node: code, fence, indent };
  }

  #addCode(line) {
    const { node, fence, indent } = this.#leaf;
    const text = line.trim();
    const closes = text.startsWith(fence) && !text.replaceAll(fence[0], "");
    if (closes && indentOf(line) < indent + TAB) this.#leaf = null;
    else this.#append(node, new Text((node.hasChildNodes() ? "\n" : "") + outdented(line, indent)));
  }

  /** If this is a table's line of dashes, turns the line before it into that table's header. */
  #openTable(text) {
    if (this.#preview || this.#leaf?.kind !== "paragraph" || !text.includes("|")) return false;
    const dashes = cellsOf(text);
    const header = this.#leaf;
    if (!dashes.length || !dashes.every((cell) => /^:?-+:?$/.test(cell))) return false;
    if (dashes.length > MAX_COLUMNS || dashes.length !== cellsOf(header.text).length) return false;
    for (const node of header.lineBreak ? [header.lineBreak, header.span] : [header.node]) {
      node.remove();
    }
    const alignments = dashes.map(alignmentOf);
    const head = element("thead", {}, row("th", header.text, alignments));
    const body = element("tbody");
    this.#parent.append(element("div", { className: "table" }, element("table", {}, head, body)));
    this.#leaf = { kind: "table", node: body, alignments };
    return true;
  }
}

function isRule(text) {
  return RULE.test(text.replaceAll(" ", ""));
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", " ".repeat(TAB)).length;
}

/** The line with up to so many columns of its indentation removed. */
function outdented(line, columns) {
  let at = 0;
  while (columns > 0 && (line[at] === " " || line[at] === "\t")) {
    columns -= line[at++] === "\t" ? TAB : 1;
  }
  return line.slice(at);
}

function cellsOf(text) {
  const cells = text.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
  return cells.slice(cells[0] ? 0 : 1, cells.at(-1) ? undefined : -1);
}

function alignmentOf(dashes) {
  if (!dashes.endsWith(":")) return "";
  return dashes.startsWith(":") ? "center" : "right";
}

function row(tag, text, alignments) {
  const cells = cellsOf(text);
  // Cells beyond the header's join the last column, so that no text is lost.
  cells.push(cells.splice(alignments.length - 1).join(" | "));
  const cell = (each, at) => element(tag, { className: alignments[at] }, renderInline(each));
  return element("tr", {}, ...cells.map(cell));
}
