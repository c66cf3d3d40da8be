// The conversation: one streamed chat completion at a time.

const RENDER_INTERVAL_MS = 50;
const MIN_DECODE_MS = 100;
const AUTOSCROLL_MARGIN_PX = 48;
const FINISH_NOTES = { length: "token limit reached", abort: "stopped" };

const promptInput = getElement("prompt");
const transcript = getElement("transcript");
let conversation = [];
let abortController = null; // of the request in progress

function createTurn() {
  const turn = { content: "", reasoning: "", tokenCount: 0, startedMs: performance.now() };
  turn.summary = createElement("summary");
  turn.reasoningBody = createElement("div", { className: "markdown" });
  turn.details = createElement("details", { className: "reasoning" }, [turn.summary, turn.reasoningBody]);
  turn.contentBody = createElement("div", { className: "markdown content" });
  turn.statistics = createElement("span", { className: "statistics" });
  turn.copyButton = createCopyButton();
  turn.element = createElement("article", { className: "assistant", ariaLabel: "Assistant" }, [
    turn.details,
    turn.contentBody,
    createElement("footer", {}, [turn.statistics, turn.copyButton]),
  ]);
  turn.details.addEventListener("toggle", () => renderMarkdown(turn.reasoningBody, turn.reasoning));
  turn.element.addEventListener("click", ({ target }) => {
    if (!target.matches(".copy")) return;
    copyText(target.closest(".code-block")?.querySelector("code").textContent ?? turn.content, target);
  });
  return turn;
}

// The decode rate, which excludes the first token. Tokens that arrive in one burst are timed from the request.
function getTokensPerSecond({ tokenCount, startedMs, firstTokenMs, lastTokenMs }) {
  const decodeMs = lastTokenMs - firstTokenMs;
  return 1000 * (decodeMs >= MIN_DECODE_MS ? (tokenCount - 1) / decodeMs : tokenCount / (lastTokenMs - startedMs));
}

function formatStatistics(turn) {
  const parts = [];
  if (turn.tokenCount) {
    parts.push(`${formatNumber(getTokensPerSecond(turn))} tokens/s`);
    parts.push(`${turn.tokenCount} token${turn.tokenCount === 1 ? "" : "s"}`);
    parts.push(`first in ${Math.round(turn.firstTokenMs - turn.startedMs)} ms`);
  }
  if (FINISH_NOTES[turn.finishReason]) parts.push(FINISH_NOTES[turn.finishReason]);
  return parts.join(" · ") || (turn.finishReason ? "" : "Waiting for the first token…");
}

function renderTurn(turn) {
  const viewport = getElement("transcript-viewport");
  const isAtEnd = viewport.scrollHeight - viewport.scrollTop - viewport.clientHeight < AUTOSCROLL_MARGIN_PX;
  turn.isRenderScheduled = false;
  turn.element.ariaBusy = !turn.finishReason;
  turn.details.hidden = !turn.reasoning.trim();
  turn.summary.textContent = turn.content || turn.finishReason ? "Reasoning" : "Reasoning…";
  if (turn.details.open) renderMarkdown(turn.reasoningBody, turn.reasoning);
  renderMarkdown(turn.contentBody, turn.content);
  turn.statistics.textContent = formatStatistics(turn);
  turn.copyButton.hidden = !turn.content;
  if (turn.errorMessage && !turn.element.querySelector(".error")) {
    turn.contentBody.after(createElement("p", { className: "error", role: "alert" }, [turn.errorMessage]));
  }
  if (isAtEnd) viewport.scrollTop = viewport.scrollHeight;
}

function applyChunk(turn, chunk) {
  const choice = chunk.choices[0];
  turn.content += choice?.delta.content ?? "";
  turn.reasoning += choice?.delta.reasoning ?? "";
  turn.finishReason ??= choice?.finish_reason;
  if (chunk.usage?.completion_tokens > turn.tokenCount) {
    turn.tokenCount = chunk.usage.completion_tokens;
    turn.lastTokenMs = performance.now();
    turn.firstTokenMs ??= turn.lastTokenMs;
  }
  if (!turn.isRenderScheduled) setTimeout(renderTurn, RENDER_INTERVAL_MS, turn);
  turn.isRenderScheduled = true;
}

async function streamTurn(turn, messages, signal) {
  try {
    const body = JSON.stringify(buildRequestBody(messages));
    const response = await fetchApi("v1/chat/completions", { method: "POST", body, signal });
    for await (const chunk of readChunks(response)) applyChunk(turn, chunk);
  } catch (error) {
    turn.finishReason = signal.aborted ? "abort" : "error";
    if (!signal.aborted) turn.errorMessage = error instanceof TypeError ? "The server is unreachable." : error.message;
  }
}

function setPrompt(text) {
  promptInput.value = text;
  resizePrompt();
}

function resizePrompt() {
  promptInput.style.height = "auto";
  if (promptInput.value) promptInput.style.height = `${promptInput.scrollHeight}px`;
}

function setAbortController(controller) {
  const hadFocus = document.activeElement.matches("#send, #stop");
  abortController = controller;
  getElement("send").hidden = Boolean(controller);
  getElement("stop").hidden = !controller;
  if (hadFocus) getElement(controller ? "stop" : "send").focus();
}

async function sendMessage(text) {
  if (abortController || !text.trim() || !validateSettings()) return;
  const messages = conversation; // "New chat" replaces `conversation` while this request is being aborted
  const message = { role: "user", content: text };
  const messageElement = createElement("article", { className: "user", ariaLabel: "You" }, [text]);
  const turn = createTurn();
  for (const element of transcript.querySelectorAll(".failed")) element.remove();
  transcript.append(messageElement, turn.element);
  setPrompt("");
  renderTurn(turn);
  turn.element.scrollIntoView({ block: "end" });

  setAbortController(new AbortController());
  await streamTurn(turn, [...messages, message], abortController.signal);
  setAbortController(null);
  renderTurn(turn);
  if (turn.errorMessage && !turn.content) {
    // The exchange stays out of the history, and its text can be sent again.
    for (const element of [messageElement, turn.element]) element.classList.add("failed");
    if (!promptInput.value) setPrompt(text);
  } else {
    messages.push(message, { role: "assistant", content: turn.content });
  }
}

getElement("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  sendMessage(promptInput.value);
});
promptInput.addEventListener("input", resizePrompt);
promptInput.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  sendMessage(promptInput.value);
});
getElement("stop").addEventListener("click", () => abortController?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !getElement("key-dialog").open) abortController?.abort();
});
getElement("new-chat").addEventListener("click", () => {
  abortController?.abort();
  conversation = [];
  transcript.replaceChildren();
  showView("chat");
  promptInput.focus();
});
for (const button of getElement("example-prompts").children) {
  button.addEventListener("click", () => {
    sendMessage(button.textContent);
    promptInput.focus();
  });
}
