// Markdown to DOM nodes. Input is untrusted and may end anywhere, as it is rendered while it streams. HTML stays
// text, and an image becomes a link, so that no text can cause a request.

const MAX_NESTING_DEPTH = 12;
const MAX_TABLE_COLUMNS = 64;
const MAX_DELIMITER_LENGTH = 3;
const FENCE_PATTERN = /^( *)(`{3,}(?=[^`]*$)|~{3,})(.*)/s;
const HEADING_PATTERN = /^ {0,3}(#{1,6}) (.*)/s;
const RULE_PATTERN = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE_PATTERN = /^ {0,3}> ?/;
const LIST_ITEM_PATTERN = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;

// Lengths are bounded so that an unclosed construct costs constant time.
const INLINE_TOKEN_PATTERN = new RegExp(
  [
    /\\(?<escaped>[!-\/:-@\[-`{-~])/,
    /(?<!`)(?<ticks>`{1,4})(?!`)(?<code>[^]{1,2000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^\[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<url>https?:\/\/[^\s<>`]{0,2000}[^\s<>`.,:;!?'")\]*_~])/,
    /(?<delimiter>\*+|_+|~+)/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

function createLink(target, children) {
  return createElement("a", { href: target, title: target, target: "_blank", rel: "noreferrer" }, children);
}

function createInlineNode(match) {
  const { escaped, code, label, target, url } = match.groups;
  if (code) return createElement("code", {}, [code]);
  if (url) return createLink(url, [url]);
  if (/^(https?:\/\/|mailto:)/i.test(target ?? "")) {
    return createLink(target, label && !label.includes("://") ? parseInline(label) : [label || target]);
  }
  return escaped ?? match[0];
}

// A run of *, _ or ~ closes as many of `openers` as it can. The rest of it is appended to `nodes` as an opener or
// as text. An opener's node is its unmatched characters.
function pushDelimiter(nodes, openers, match) {
  let run = match[0];
  const character = run[0];
  const minLength = character === "~" ? 2 : 1;
  const before = match.input[match.index - 1] ?? " ";
  const after = match.input[match.index + run.length] ?? " ";
  const isIntraword = (neighbor) => character === "_" && /[\p{L}\p{N}]/u.test(neighbor);
  const isUsable = () => run.length >= minLength && run.length <= MAX_DELIMITER_LENGTH;
  while (isUsable() && /\S/.test(before) && !isIntraword(after)) {
    const openerIndex = openers.findLastIndex((nodeIndex) => nodes[nodeIndex][0] === character);
    if (openerIndex < 0) break;
    const nodeIndex = openers[openerIndex];
    const length = Math.min(run.length, nodes[nodeIndex].length, 2);
    const tagName = character === "~" ? "del" : length === 2 ? "strong" : "em";
    nodes.push(createElement(tagName, {}, nodes.splice(nodeIndex + 1)));
    nodes[nodeIndex] = nodes[nodeIndex].slice(length);
    openers.length = openerIndex + (nodes[nodeIndex].length >= minLength);
    run = run.slice(length);
  }
  if (isUsable() && /\S/.test(after) && !isIntraword(before) && openers.length < MAX_NESTING_DEPTH) {
    openers.push(nodes.length);
  }
  if (run) nodes.push(run);
}

function parseInline(text) {
  const nodes = [];
  const openers = [];
  let offset = 0;
  for (const match of text.matchAll(INLINE_TOKEN_PATTERN)) {
    if (match.index > offset) nodes.push(text.slice(offset, match.index));
    offset = match.index + match[0].length;
    if (match.groups.delimiter) pushDelimiter(nodes, openers, match);
    else nodes.push(createInlineNode(match));
  }
  nodes.push(text.slice(offset));
  return nodes;
}

function getIndent(line) {
  return /^[ \t]*/.exec(line)[0].length;
}

function removeIndent(line, maxIndent) {
  return line.slice(Math.min(getIndent(line), maxIndent));
}

// Consumes lines from reader.index for as long as `predicate` holds.
function takeLines(reader, predicate) {
  const start = reader.index;
  while (reader.index < reader.lines.length && predicate(reader.lines[reader.index])) reader.index++;
  return reader.lines.slice(start, reader.index);
}

function parseCodeBlock(reader) {
  const [, indent, fence, language] = FENCE_PATTERN.exec(reader.lines[reader.index++]);
  const isClosingFence = (line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const lines = takeLines(reader, (line) => !isClosingFence(line));
  reader.index++;
  const code = lines.map((line) => removeIndent(line, indent.length)).join("\n");
  return createElement("div", { className: "code-block" }, [
    createElement("div", { className: "code-header" }, [createElement("span", {}, [language.trim()]), createCopyButton()]),
    createElement("pre", {}, [createElement("code", {}, [code])]),
  ]);
}

function parseHeading(reader) {
  const [, marker, text] = HEADING_PATTERN.exec(reader.lines[reader.index++]);
  return createElement(`h${marker.length}`, {}, parseInline(text.trim()));
}

function parseRule(reader) {
  reader.index++;
  return createElement("hr");
}

function parseQuote(reader) {
  const lines = takeLines(reader, (line) => QUOTE_PATTERN.test(line)).map((line) => line.replace(QUOTE_PATTERN, ""));
  return createElement("blockquote", {}, parseBlocks(lines, reader.depth + 1));
}

// An item continues over the lines that are indented further than its marker.
function parseList(reader) {
  const firstNumber = LIST_ITEM_PATTERN.exec(reader.lines[reader.index])[2];
  const list = firstNumber ? createElement("ol", { start: Number(firstNumber) }) : createElement("ul");
  for (;;) {
    const firstLine = reader.lines[reader.index] ?? "";
    const match = LIST_ITEM_PATTERN.exec(firstLine);
    if (!match || !match[2] !== !firstNumber || RULE_PATTERN.test(firstLine)) return list;
    reader.index++;
    const lines = takeLines(reader, (line) => !line.trim() || line[0] === "\t" || getIndent(line) > match[1].length + 1);
    const itemLines = [firstLine.slice(match[0].length), ...lines.map((line) => removeIndent(line, match[0].length))];
    list.append(createElement("li", {}, parseBlocks(itemLines, reader.depth + 1)));
  }
}

function splitTableRow(line) {
  return line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
}

function isTableStart(reader) {
  const [header, separator] = reader.lines.slice(reader.index, reader.index + 2);
  if (!header.includes("|") || !separator?.includes("|")) return false;
  const cells = splitTableRow(separator);
  return cells.length <= MAX_TABLE_COLUMNS && cells.every((cell) => /^:?-+:?$/.test(cell));
}

function parseTable(reader) {
  const [header, separator, ...rows] = takeLines(reader, (line) => line.includes("|")).map(splitTableRow);
  const classNames = separator.map((cell) => (!cell.endsWith(":") ? "" : cell[0] === ":" ? "align-center" : "align-right"));
  const createCell = (tagName, text, index) =>
    createElement(tagName, { className: classNames[index] ?? "" }, parseInline(text.replaceAll("\\|", "|")));
  const createRow = (tagName, cells) => createElement("tr", {}, cells.map((text, index) => createCell(tagName, text, index)));
  const table = createElement("table", {}, [
    createElement("thead", {}, [createRow("th", header)]),
    createElement("tbody", {}, rows.map((cells) => createRow("td", cells))),
  ]);
  return createElement("div", { className: "table-viewport" }, [table]);
}

// Returns the parser of the block that starts at reader.index, or null for a paragraph's line.
function findBlockParser(reader) {
  const line = reader.lines[reader.index];
  if (FENCE_PATTERN.test(line)) return parseCodeBlock;
  if (HEADING_PATTERN.test(line)) return parseHeading;
  if (RULE_PATTERN.test(line)) return parseRule;
  if (reader.depth < MAX_NESTING_DEPTH && QUOTE_PATTERN.test(line)) return parseQuote;
  if (reader.depth < MAX_NESTING_DEPTH && LIST_ITEM_PATTERN.test(line)) return parseList;
  return isTableStart(reader) ? parseTable : null;
}

function parseParagraph(reader) {
  const lines = takeLines(reader, (line) => line.trim() && !findBlockParser(reader));
  return createElement("p", {}, parseInline(lines.join("\n").trim()));
}

function parseBlocks(lines, depth) {
  const reader = { lines, depth, index: 0 };
  const blocks = [];
  while (reader.index < lines.length) {
    if (lines[reader.index].trim()) blocks.push((findBlockParser(reader) ?? parseParagraph)(reader));
    else reader.index++;
  }
  return blocks;
}

// Unchanged blocks keep their nodes, so that a selection or a scroll position survives the next token.
function renderMarkdown(container, text) {
  const oldBlocks = [...container.children];
  const blocks = parseBlocks(text.split(/\r?\n/), 0);
  blocks.forEach((block, index) => {
    if (!oldBlocks[index]) container.append(block);
    else if (!oldBlocks[index].isEqualNode(block)) oldBlocks[index].replaceWith(block);
  });
  for (const block of oldBlocks.slice(blocks.length)) block.remove();
}
