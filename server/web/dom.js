// The page's scripts are concatenated into one, in the order that server/web/page.c lists them.
"use strict";

function getElement(id) {
  return document.getElementById(id);
}

// A child that is a string becomes a text node. Nothing on the page parses a string as HTML.
function createElement(tagName, properties = {}, children = []) {
  const element = Object.assign(document.createElement(tagName), properties);
  for (const child of children) element.append(child);
  return element;
}

function createCopyButton() {
  return createElement("button", { type: "button", className: "copy" }, ["Copy"]);
}

// navigator.clipboard is undefined over plain HTTP, except on localhost.
async function copyText(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    const buffer = document.body.appendChild(createElement("textarea", { value: text }));
    buffer.select();
    document.execCommand("copy");
    buffer.remove();
    button.focus();
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function formatNumber(value) {
  const options = value >= 10000 ? { notation: "compact" } : { maximumFractionDigits: value < 10 ? 1 : 0 };
  return value.toLocaleString("en-US", options);
}
