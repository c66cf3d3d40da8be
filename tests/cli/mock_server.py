"""An OpenAI-compatible server whose delays and faults a test chooses, by replacing `handler`."""

import asyncio
import contextlib
import json
import threading
import time
from dataclasses import dataclass


@dataclass
class Exchange:
    index: int
    arrived: float
    head: str
    body: dict
    writer: asyncio.StreamWriter

    def send_event(self, event):
        self.writer.write(f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode())

    def respond(self, status, value):
        text = json.dumps(value)
        self.writer.write(f"HTTP/1.1 {status} X\r\nConnection: close\r\n\r\n{text}".encode())

    def begin_stream(self):
        self.writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        self.send_delta("", role="assistant")

    def send_delta(self, text, finish=None, **delta):
        choice = {"delta": {"content": text} | delta} if "messages" in self.body else {"text": text}
        self.send_event({"choices": [choice | {"finish_reason": finish}]})

    def end_stream(self, tokens=None):
        self.send_delta("", "stop")
        if tokens:
            self.send_event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": tokens}})
        self.send_event("[DONE]")

    async def stream_response(self, first_s=0.0, gap_s=0.0):
        self.begin_stream()
        tokens = self.body.get("max_tokens", 3)
        for i in range(tokens):
            await asyncio.sleep(gap_s if i else first_s)
            self.send_delta(f" {self.index}.{i}")
        self.end_stream(tokens)


class MockServer:
    def __init__(self):
        self.unready_count = 0  # of the next requests, which get 503
        self.exchanges, self.owner, self.key = [], "someone", None
        self.handler = lambda exchange: exchange.stream_response()
        self.loop = asyncio.new_event_loop()
        self.listener = self.loop.run_until_complete(
            asyncio.start_server(self.handle, "127.0.0.1", 0, backlog=4096)
        )
        self.port = self.listener.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()

    @property
    def bodies(self):
        return [exchange.body for exchange in self.exchanges]

    async def handle(self, reader, writer):
        ended = (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError)
        with contextlib.suppress(*ended), contextlib.closing(writer):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            size = int(head.partition("Content-Length:")[2].split("\r")[0] or 0)
            body = json.loads(await reader.readexactly(size) or "{}")
            exchange = Exchange(len(self.exchanges), time.monotonic(), head, body, writer)
            if self.key and f"Authorization: Bearer {self.key}\r" not in head:
                exchange.respond(401, {"error": {"message": "wrong key"}})
            elif self.unready_count:
                self.unready_count -= 1
                exchange.respond(503, {"error": {"message": "loading"}})
            elif head.startswith("GET /v1/models "):
                exchange.respond(200, {"data": [{"id": "mock", "owned_by": self.owner}]})
            else:
                self.exchanges.append(exchange)
                await self.handler(exchange)

    def close(self):
        async def cancel():
            self.listener.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(cancel(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()
