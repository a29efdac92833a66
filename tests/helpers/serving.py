"""Servers on a free port of the loopback, in a thread or in a process."""

import json
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_engine
from sharktank_like.serving.options import ServeOptions
from sharktank_like.serving.server import listen, make_server, url_of

HELLO = [{"role": "user", "content": "It was"}]


class Served:
    def __init__(self, url, key="none", engine=None, process=None):
        self.url, self.key, self.engine, self.process = (
            url.removesuffix("/v1"),
            key,
            engine,
            process,
        )
        self.client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)
        self.model = self.client.models.list().data[0].id

    def complete(self, prompt="It was", **fields):
        fields = {"model": self.model, "temperature": 0, "max_tokens": 12} | fields
        return self.client.completions.create(prompt=prompt, **fields)

    def chat(self, messages=HELLO, **fields):
        fields = {"model": self.model, "temperature": 0, "max_tokens": 12} | fields
        return self.client.chat.completions.create(messages=messages, **fields)

    def fetch(self, path, body=None):
        """The status and the text, without the official client's own checks."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}"}
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers)
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def metric(self, name):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        return sum(
            s.value for f in families for s in f.samples if s.name == f"sharktank_like_{name}"
        )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(source, **flags):
    options, engine = ServeOptions(port=0, **flags), open_engine(source, Placement())
    with listen(options) as listener:
        server = make_server(engine, str(source), options, Placement())
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            served = Served(url_of(listener), flags.get("api_key", "none"), engine)
            with served.client:
                yield served
        finally:
            server.should_exit = True
            thread.join(60)
            assert not thread.is_alive()


@contextmanager
def serving_process(source, *flags, python=(sys.executable,), key="none", env=None):
    command = [*python, "-m", "sharktank_like", "serve", source, "--port=0", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": env}
    with subprocess.Popen([str(word) for word in command], **pipes) as process:
        try:
            lines = []
            for line in process.stdout:
                lines.append(line)
                if line.startswith("Serving "):
                    break
            assert lines[-1].startswith("Serving "), "".join(lines)
            yield Served(line.split()[-1], key, process=process)
        finally:
            process.terminate()


class Script:
    """Makes a served model write a text, wherever a grammar lets it, and then its end token."""

    def __init__(self, served, monkeypatch):
        self.tokens, engine = [], served.engine
        self._tokenizer, self._end, run = engine.tokenizer, engine.end_tokens[0], engine.run

        def scripted(call, cache, *, best_only=False):
            scores = run(call, cache)
            if call.kind != "decode":
                self._start = call.seq_lens[0]
            step = call.seq_lens[0] - self._start
            scores.logits[..., self.tokens[min(step, len(self.tokens) - 1)]] += 50
            return scores

        monkeypatch.setattr(engine, "run", scripted)
        monkeypatch.setitem(vars(engine.limits), "runs_ahead", False)

    def says(self, text):
        self.tokens = [*self._tokenizer.encode(text, special_tokens=False), self._end]
