// Requests to the daemon, and the API key. URLs are relative, so that the page also works under a proxy's prefix.

// Access throws if the browser blocks site data. The page then keeps nothing across reloads.
function loadItem(storageName, key) {
  try {
    return JSON.parse(window[storageName].getItem(key));
  } catch {
    return null;
  }
}

function saveItem(storageName, key, value) {
  try {
    window[storageName].setItem(key, JSON.stringify(value));
  } catch {}
}

let apiKey = loadItem("sessionStorage", "tokamak.apiKey") ?? "";

function openKeyDialog(errorMessage = "") {
  Object.assign(getElement("key-error"), { textContent: errorMessage, hidden: !errorMessage });
  getElement("change-key").hidden = false;
  if (!getElement("key-dialog").open) getElement("key-dialog").showModal();
  getElement("key").select();
}

// Returns a successful response, or throws the server's error message. Asks for the key after status 401.
async function fetchApi(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header value holds bytes, one per character.
  if (apiKey) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) openKeyDialog(apiKey && "The server rejected this key.");
  // A request that has an Origin and a wrong key gets 403. The model list is fetched without an Origin.
  if (response.status === 403 && options.method) loadModelName().catch(() => {});
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server returned status ${response.status}.`);
}

// Yields each chunk of a server-sent event stream, and throws if the stream reports an error or is truncated.
async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the response was complete.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function loadModelName() {
  const models = await (await fetchApi("v1/models")).json();
  getElement("model-name").textContent = models.data[0].id;
  getElement("change-key").hidden = !apiKey;
  document.title = `${models.data[0].id} · tokamak`;
}

getElement("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  apiKey = getElement("key").value.trim();
  try {
    await loadModelName();
  } catch (error) {
    if (error instanceof TypeError) openKeyDialog("The server is unreachable."); // fetch's network error
    return;
  }
  saveItem("sessionStorage", "tokamak.apiKey", apiKey);
  getElement("key-dialog").close();
  getElement("prompt").focus();
});
getElement("key-cancel").addEventListener("click", () => getElement("key-dialog").close());
getElement("change-key").addEventListener("click", () => openKeyDialog());

loadModelName().catch(() => {}); // the key dialog or the server status shows the failure
