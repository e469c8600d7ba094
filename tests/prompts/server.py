"""An OpenAI-compatible server on loopback that misbehaves as it is told to."""

import json
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DOMAINS = None  # stands for the request for domains, where a class's name stands for its own


@dataclass
class Reply:
    body: object
    status: int = 200
    headers: dict = field(default_factory=lambda: {"retry-after-ms": "1"})


def completion(content, finish_reason="stop", refusal=None):
    text = content if content is None or isinstance(content, str) else json.dumps(content)
    message = {"role": "assistant", "content": text, "refusal": refusal}
    choices = [{"index": 0, "message": message, "finish_reason": finish_reason}]
    return Reply({"choices": choices, "usage": {"prompt_tokens": 100, "completion_tokens": 10}})


def failure(status, message="no", code=None):
    return Reply({"error": {"message": message, "code": code}}, status)


class Server(ThreadingHTTPServer):
    """`script[name]` lists what that class gets before its right answer.

    An entry is a Reply, or a function that is called first and may return one.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = defaultdict(list)
        self.asked, self.bodies, self.keys = [], [], set()
        self.headers = []
        self.closing = threading.Event()

    def hang(self):
        self.closing.wait(60)

    def answer(self, body):
        data = json.loads(body["messages"][-1]["content"])
        name = data.get("class", DOMAINS)
        self.asked.append(name)
        self.bodies.append(body)
        step = self.script[name].pop(0) if self.script[name] else None
        if reply := step() if callable(step) else step:
            return reply
        if name is DOMAINS:
            return completion({"domains": [f"style {at}" for at in range(data["count"])]})
        return completion({"descriptions": [f"{name} in {one}" for one in data["domains"]]})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.keys.add(self.headers["Authorization"])
        self.server.headers.append(str(self.headers))
        reply = self.server.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if reply.body is None:
            return  # hang up
        payload = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(payload)}
        with suppress(ConnectionError):  # a client that stopped does not wait for its answer
            self.send_response(reply.status)
            for name, value in (headers | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(payload)

    def log_message(self, *_):
        pass
