"""Starts servers and sends them requests. The client is light, as it shares their cores."""

import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

OURS = (sys.executable, "-m", "sharktank_like", "serve")
GREEDY = {"temperature": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Server:
    port: int

    @contextmanager
    def request(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=1200)) as link:
            method, headers = "POST" if body else "GET", {"Content-Type": "application/json"}
            link.request(method, path, body and json.dumps(body), headers)
            with link.getresponse() as response:
                if response.status != 200:
                    raise ConnectionError(response.read())
                yield response

    def events(self, prompt: list[int], count: int) -> Iterator[bytes]:
        body = {"prompt": prompt, "max_tokens": count, "stream": True, **GREEDY}
        with self.request("/v1/completions", body) as response:
            yield from (line[6:] for line in response if line.startswith(b"data: {"))

    def text(self, prompt: list[int], count: int) -> str:
        choices = [json.loads(event)["choices"][0] for event in self.events(prompt, count)]
        if choices[-1]["finish_reason"] != "length":
            raise RuntimeError(f"a stream ended with {choices[-1]}")
        return "".join(choice["text"] for choice in choices)

    def metric(self, name: str) -> float:
        with self.request("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return sum(s.value for f in families for s in f.samples if s.name.endswith(name))


@contextmanager
def started(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(free.getsockname()[1])
    words = [str(word) for word in (*command, "--port", server.port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), server.request("/health"):
                    break
                time.sleep(0.2)
            else:
                raise SystemExit(f"{words} failed")
            yield server
        finally:
            process.terminate()
