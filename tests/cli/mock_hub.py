"""A Hugging Face hub with one model. As on the real one, large files redirect to another address."""

import contextlib
import hashlib
import json
import posixpath
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

NAME = "owner/model"
EXPIRED_TOKEN = "hf_expired"
PAGE_SIZE = 3


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def respond(self, status, body=b"", headers=None, sent_bytes=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent_bytes])

    def do_GET(self):
        hub = self.server.hub
        hub.requests.append((self.path, self.headers))
        path, _, cursor = self.path.partition("?cursor=")
        authorization = self.headers["Authorization"]
        if self.server is hub.store:
            self.send_file(hub, path.removeprefix("/store/"))
        elif authorization == f"Bearer {EXPIRED_TOKEN}":
            self.respond(401, {"error": "Invalid credentials in Authorization header"})
        elif path.startswith(f"/api/models/{NAME}/"):
            route, revision, *directory = path.split("/")[5:]
            if hub.api_faults:
                self.respond(429, {"error": "Too many requests"}, hub.api_faults.pop(0))
            elif route == "tree":
                self.send_listing(hub, "".join(directory), int(cursor or 0))
            elif unquote(revision) in ("main", "refs/pr/1", hub.commit):
                self.respond(200, {"sha": hub.commit})
            else:
                self.respond(404, {"error": "No such revision"})
        elif not path.startswith(f"/{NAME}/resolve/"):
            self.respond(401, {"error": "Invalid username or password."})
        elif hub.token and authorization != f"Bearer {hub.token}":
            self.respond(403 if authorization else 401, {"error": "Access to the model is restricted."})
        elif "lfs" in hub.get_entry(name := path.split("/", 5)[5]):
            self.respond(302, headers={"Location": f"{hub.store_url}/store/{name}"})
        else:
            self.send_file(hub, name)

    def send_listing(self, hub, directory, first):
        entries = [hub.get_entry(name) for name in hub.files if posixpath.dirname(name) == directory]
        subdirectories = set() if directory else {posixpath.dirname(name) for name in hub.files} - {""}
        entries += [{"type": "directory", "path": name, "size": 0} for name in sorted(subdirectories)]
        end = first + PAGE_SIZE
        # Like a mirror's, the link names another server.
        link = (
            f'<{hub.store_url}/tree?cursor=0>; rel="first", <{hub.store_url}/tree?cursor={end}>; rel="next"'
        )
        self.respond(200, entries[first:end], {"Link": link} if end < len(entries) else {})

    def send_file(self, hub, name):
        data = hub.files[name]
        fault = hub.faults.pop(0) if hub.faults and self.server is hub.store else None
        first = int((self.headers["Range"] or "bytes=0-")[6:-1]) if fault != "no ranges" else 0
        headers = {"Content-Range": f"bytes {first}-{len(data) - 1}/{len(data)}"} if first else {}
        if hub.barrier and self.server is hub.store:
            hub.barrier.wait()
        if isinstance(fault, dict):
            return self.respond(429, b"no", fault)
        if isinstance(fault, int):
            return self.respond(fault, b"no")
        body = {"corrupt": data[:-1] + bytes([data[-1] ^ 1]), "excess": data + b"x"}.get(fault, data)[first:]
        self.respond(206 if first else 200, body, headers, 1000 if fault in ("truncate", "stall") else None)
        if fault == "stall":
            hub.released.wait()
            with contextlib.suppress(OSError):
                self.wfile.write(body[1000:])


class Hub:
    def __init__(self, files):
        self.files, self.token, self.requests = files, None, []
        # Injected into the store's next responses: a status, truncate, stall, corrupt, excess or "no ranges".
        # A dict is the headers of a 429.
        self.faults = []
        self.api_faults = []  # the headers of a 429 for each of the API's next responses
        self.barrier = None  # every request to the store waits at it
        self.released = threading.Event()
        self.api, self.store = self.listen(), self.listen()
        self.url = f"http://127.0.0.1:{self.api.server_port}"
        self.store_url = f"http://127.0.0.1:{self.store.server_port}"

    def listen(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def close(self):
        self.released.set()
        for server in (self.api, self.store):
            server.shutdown()
            server.server_close()

    @property
    def commit(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()

    def get_entry(self, name):
        data = self.files[name]
        entry = {"type": "file", "path": name, "size": len(data)}
        if name.endswith(".safetensors"):
            return entry | {
                "oid": "0" * 40,
                "lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)},
            }
        return entry | {"oid": hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()}

    def get_store_requests(self):
        return [headers for path, headers in self.requests if path.startswith("/store/")]
