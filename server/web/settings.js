// The settings form, and the navigation that narrow screens need to reach it.

const settingsForm = getElement("settings");

function showView(viewName) {
  document.body.dataset.view = viewName;
  for (const button of document.querySelectorAll("nav button")) {
    button.setAttribute("aria-pressed", button.dataset.view === viewName);
  }
}

// Returns false after showing the first invalid field.
function validateSettings() {
  if (settingsForm.checkValidity()) return true;
  showView("settings");
  return settingsForm.reportValidity();
}

// An empty field is omitted, so that the model's default applies.
function buildRequestBody(messages) {
  const { system, enable_thinking: enableThinking } = settingsForm.elements;
  const body = {
    messages: system.value.trim() ? [{ role: "system", content: system.value }, ...messages] : messages,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  for (const input of settingsForm.querySelectorAll("input")) {
    if (input.value) body[input.name] = input.valueAsNumber;
  }
  if (enableThinking.value) body.chat_template_kwargs = { enable_thinking: enableThinking.value === "true" };
  return body;
}

for (const [name, value] of Object.entries(loadItem("localStorage", "tokamak.settings") ?? {})) {
  const field = settingsForm.elements.namedItem(name);
  if (field) field.value = value;
}
settingsForm.addEventListener("input", () =>
  saveItem("localStorage", "tokamak.settings", Object.fromEntries(new FormData(settingsForm))),
);
settingsForm.addEventListener("reset", () => saveItem("localStorage", "tokamak.settings", {}));
for (const button of document.querySelectorAll("nav button")) {
  button.addEventListener("click", () => showView(button.dataset.view));
}
