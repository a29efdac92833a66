"""The key, the limits, and what happens when clients, the worker or the process go away."""

import http.client
import json
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import sharktank_like as stl
from sharktank_like.serving import app, server, worker
from tests.helpers.common import FIXTURES, compiled, random_tokens, slow_but
from tests.helpers.serving import serving, serving_process, wait_until

LONG = {"max_tokens": 150, "extra_body": {"ignore_eos": True}}


def connect(served):
    return http.client.HTTPConnection(served.url.removeprefix("http://"), timeout=60)


def hold_steps(served, monkeypatch):
    """Each call of the model then takes one release of the semaphore."""
    steps, run = threading.Semaphore(0), served.engine.run
    monkeypatch.setattr(served.engine, "run", lambda *a, **k: steps.acquire() and run(*a, **k))
    return steps


def test_the_key_guards_all_but_health(llama):
    with serving(llama, api_key="sesame") as served:
        assert served.url.startswith("http://127.0.0.1:")
        assert served.complete().choices
        with pytest.raises(openai.AuthenticationError, check=lambda e: e.code == "invalid_api_key"):
            served.client.with_options(api_key="sesam").models.list()
        served.key = "é"
        paths = ("/health", "/metrics", "/v1/models", "/v1/models/x")
        assert [served.fetch(path)[0] for path in paths] == [200, 401, 401, 401]
        assert served.fetch("/v1/completions", {"prompt": "It"})[0] == 401


def test_a_large_or_slow_body_is_refused(llama, monkeypatch):
    monkeypatch.setattr(app, "SECONDS_FOR_A_BODY", 0.2)
    with serving(llama, max_body_bytes=100) as served:
        for length, status in ((10**12, 413), (50, 408)):
            connection = connect(served)
            connection.request("POST", "/v1/completions", b"{", {"Content-Length": str(length)})
            assert connection.getresponse().status == status
            connection.close()
        connection = connect(served)
        connection.request("POST", "/v1/completions", iter([b" " * 60] * 2), encode_chunked=True)
        assert connection.getresponse().status == 413


def test_a_full_queue_refuses_at_once(llama, monkeypatch):
    with serving(llama, max_queue=3) as served:
        steps = hold_steps(served, monkeypatch)
        stream = served.complete(n=3, stream=True)
        with pytest.raises(openai.RateLimitError):
            served.complete()
        steps.release(10**4)
        assert {chunk.choices[0].index for chunk in stream} == {0, 1, 2}
        assert len(served.complete(n=2).choices) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_pages(llama, monkeypatch, stream):
    with serving(llama) as served:
        steps, connection = hold_steps(served, monkeypatch), connect(served)
        body = {"prompt": "It", "max_tokens": 150, "ignore_eos": True, "stream": stream}
        connection.request("POST", "/v1/completions", json.dumps(body))
        wait_until(lambda: served.metric("used_pages") == 1)
        connection.close()
        wait_until(lambda: 'status="499"' in served.fetch("/metrics")[1])
        steps.release()
        wait_until(lambda: served.metric("used_pages") == 0)
        assert served.metric("generated_tokens_total") == 1


@pytest.mark.slow
def test_a_client_that_stops_reading_is_dropped(llama, monkeypatch):
    monkeypatch.setattr(server, "SECONDS_TO_READ", 1)
    with serving(llama) as served:
        connection = connect(served)
        body = {"prompt": [5] * 150, "n": 128, "echo": True, "logprobs": 20, "stream": True}
        connection.request("POST", "/v1/completions", json.dumps(body | {"max_tokens": 1}))
        wait_until(lambda: served.metric("responses_total") == 1)


def test_many_clients_on_few_pages_get_what_they_get_alone(float_bundle):
    prompts = [random_tokens(5 + 7 * number, seed=number % 3) for number in range(12)]
    fields = {"max_tokens": 60, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    with serving(float_bundle) as served:
        alone = [served.complete(prompt, **fields).choices for prompt in prompts]
    with serving(float_bundle, pages=7) as served, ThreadPoolExecutor(12) as threads:
        together = threads.map(lambda prompt: served.complete(prompt, **fields).choices, prompts)
        assert list(together) == alone  # to the last bit of each logprob
        assert served.metric("preemptions_total") > 0 == served.metric("used_pages")


def test_the_cache_bounds_the_context(llama, caplog):
    with serving(llama, pages=3) as served:
        assert "limits the context to 64 tokens" in caplog.text
        assert served.complete([5] * 64, max_tokens=1).usage.total_tokens == 65
        with pytest.raises(
            openai.BadRequestError, check=lambda e: e.code == "context_length_exceeded"
        ):
            served.complete([5] * 64, max_tokens=2)


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_dead_worker_fails_requests_and_health(llama, monkeypatch, fault):
    with serving(llama) as served:
        if fault == "crash":
            monkeypatch.setattr(served.engine, "run", lambda *_, **__: 1 / 0)
        else:
            monkeypatch.setattr(worker, "MOST_SECONDS_PER_STEP", 1.5)
            hold_steps(served, monkeypatch)
        with pytest.raises(openai.APIError, match="worker is dead"):
            list(served.complete(stream=True))
        with pytest.raises(openai.InternalServerError, match="worker is dead"):
            served.chat()
        assert served.fetch("/health")[0] == 503


def test_logits_that_overflow_fail_only_their_request(llama, monkeypatch):
    with serving(llama) as served:
        run = served.engine.run

        def overflowing(call, cache, **options):
            scores = run(call, cache, **options)
            scores.logits[(call.tokens[:, 0] == 7) & (call.start_positions == 0)] = np.inf
            return scores

        monkeypatch.setattr(served.engine, "run", overflowing)
        with pytest.raises(openai.InternalServerError, match="not finite"):
            served.complete([7])
        assert served.complete([8]).choices and served.metric("used_pages") == 0


def test_the_command_finishes_its_requests_on_sigterm_and_logs_no_prompt(float_bundle):
    env = os.environ | {"SHARKTANK_LIKE_API_KEY": "sesame"}
    with serving_process(float_bundle, key="sesame", env=env) as served:
        assert served.fetch("/v1/completions?q=secret", {"prompt": "secret", "n": 0})[0] == 400
        with open(f"/proc/{served.process.pid}/maps") as maps:  # noqa: PTH123
            assert "libtorch" not in maps.read()
        stream = served.complete("secret", n=40, stream=True, **LONG)
        served.process.send_signal(signal.SIGTERM)
        assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 40
        assert (served.process.wait(60), served.process.stdout.read()) == (0, "")


def test_bad_flags_are_named(llama, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = command("serve", llama, "--port", taken.getsockname()[1])
    assert outcome.status == 2 and "Address already in use" in outcome.err
    assert "API key" in command("serve", llama, "--api-key=").err
    assert "two pages" in command("serve", llama, "--port=0", "--pages=1").err


def test_a_bundle_of_the_last_release(caplog):
    bundle, prompts = FIXTURES / "format_1/bundle", [[5, 6, 7], [8]]
    expected = stl.LLM(bundle).generate(prompts, max_new_tokens=12, details=True)
    with serving(bundle) as served:
        assert [c.text for c in served.complete(prompts).choices] == [e.text for e in expected]


def test_a_sharded_bundle(sharded_bundle, llama):
    with serving(sharded_bundle) as served:
        assert served.complete().choices[0].text == stl.LLM(llama).generate(
            "It was", max_new_tokens=12
        )


@pytest.mark.slow
def test_a_pipeline_of_processes(sharded_bundle, llama):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    expected = stl.LLM(llama).generate(["It", "the"], max_new_tokens=12)
    with serving_process(sharded_bundle, python=torchrun) as served:
        assert [choice.text for choice in served.complete(["It", "the"]).choices] == expected
        stream = served.complete(stream=True, **LONG)
        served.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"


@pytest.mark.slow
def test_a_bundle_that_returns_only_its_best_logits(one_block, tmp_path):
    fields = {"logprobs": 5, "logit_bias": {40: 3}, "presence_penalty": 1}
    bundle = compiled(one_block, tmp_path, top_k=2, kv_cache_dtype="float32", exact=True)
    with serving(bundle) as served, serving(one_block) as eager:
        got, expected = (own.complete(**fields).choices[0].logprobs for own in (served, eager))
    assert got.tokens == expected.tokens
    assert got.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-4)


@pytest.mark.parametrize("engine", slow_but(["eager"], ["eager", "compiled"]))
def test_a_scale_per_tensor_does_not_join_requests(engine, one_block, tmp_path):
    prompts, fields = [random_tokens(40), random_tokens(70), [5]], {"logprobs": 0}
    stl.quantize(one_block, "fp8-tensor").save(source := tmp_path / "m.irpa")
    if engine == "compiled":
        source = compiled(source, tmp_path / "out", bs_decode=(1, 4))
    with serving(source) as served:
        alone = [served.complete(prompt, **fields).choices[0].logprobs for prompt in prompts]
        assert [choice.logprobs for choice in served.complete(prompts, **fields).choices] == alone
