"""Scripts that need a process of their own. The arguments are a function's name and a model."""

import atexit
import gc
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sharktank_like as stl

PROMPT = list(range(5, 45))
OPTIONS = {"max_new_tokens": 8, "ignore_eos": True}


def load(source):
    return stl.LLM(source, threads=2)


def in_child(work):
    """The child leaves through the whole of Python's shutdown, unlike multiprocessing's."""
    if (child := os.fork()) == 0:
        signal.alarm(30)
        work()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0


def error_of(work, *arguments):
    try:
        work(*arguments)
    except (stl.InputError, ConnectionError) as error:
        return str(error)
    raise AssertionError("it raised nothing")


def keep_generating(llm, prompt, stop):
    started = threading.Event()

    def work():
        while not stop.is_set():
            llm.generate(prompt, **OPTIONS)
            started.set()

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    started.wait()
    return thread


def fork(source):
    models = [load(source), load(source)]
    expected = models[0].generate(PROMPT, **OPTIONS)
    stream, unused = (models[0].stream(PROMPT, **OPTIONS) for _ in range(2))
    start, _ = [next(stream) for _ in range(3)], next(unused)

    def inherited():
        assert models[0].generate(PROMPT, **OPTIONS) == expected

    def own():
        unused.close()
        models.clear()
        gc.collect()
        assert load(source).generate(PROMPT, **OPTIONS) == expected

    def rest_of_stream():
        assert start + list(stream) == expected

    def grandchild():
        inherited()
        in_child(inherited)

    for work in (inherited, own, rest_of_stream, grandchild):
        in_child(work)
    child = multiprocessing.get_context("fork").Process(target=inherited, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    rest_of_stream()


def fork_after_the_bundle_changed(source):
    llm, manifest = load(source), Path(source, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"end_tokens": [7]}))

    def refused():
        assert "it has changed" in error_of(llm.generate, PROMPT)

    in_child(refused)
    assert "torch" not in sys.modules


def fork_beside_a_thread(source):
    llm, stop = load(source), threading.Event()
    expected = llm.generate(PROMPT, **OPTIONS)
    thread = keep_generating(llm, PROMPT, stop)

    def inherited():
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(llm.generate, PROMPT, **OPTIONS).result() == expected

    for _ in range(4):
        time.sleep(random.random() / 50)
        in_child(inherited)
    stop.set()
    thread.join()


def exit_beside_threads(source):
    llm = load(source)
    for prompt in (PROMPT, "It was the best of times"):
        keep_generating(llm, prompt, threading.Event())
    sys.unfinished = llm.stream("It was")
    next(sys.unfinished)
    time.sleep(random.random() / 50)


def exit_handlers(source):
    """Handlers that are older than the LLM run after any that it registers."""
    stop = threading.Event()

    def at_exit():
        stop.set()
        thread.join()
        assert llm.generate(PROMPT, **OPTIONS) == expected

    atexit.register(at_exit)
    llm = load(source)
    expected = llm.generate(PROMPT, **OPTIONS)
    thread = keep_generating(llm, PROMPT, stop)


def interrupt(source):
    llm = load(source)
    expected = llm.generate(PROMPT, **OPTIONS)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool:  # it would wait for any lock that was left held
        for _ in range(20):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.02))
                llm.generate(PROMPT, max_new_tokens=100, ignore_eos=True)
                time.sleep(1)
            except KeyboardInterrupt:
                assert pool.submit(llm.generate, PROMPT, **OPTIONS).result() == expected


def threads(source):
    llm = load(source)
    prompts = [PROMPT[:length] for length in (1, 40, 7, 7, 7, 33)]
    expected = {len(prompt): llm.generate(prompt, **OPTIONS) for prompt in prompts}
    random.shuffle(prompts)  # differently in each process of a pipeline
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = pool.map(lambda prompt: llm.generate(prompt, **OPTIONS), prompts)
        assert list(answers) == [expected[len(prompt)] for prompt in prompts]


# The rest are for the processes of a pipeline.

RANK = int(os.environ.get("RANK", 0))


def barrier():
    from torch import distributed

    distributed.barrier()


def all_interrupted(source):
    """As a terminal does, the first process signals all of them at once."""
    from torch import distributed

    llm = load(source)
    expected, processes = llm.generate(PROMPT, **OPTIONS), [None] * distributed.get_world_size()
    distributed.all_gather_object(processes, os.getpid())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if RANK == 0:
        os.setpgid(0, 0)
    barrier()
    os.setpgid(0, processes[0])
    for _ in range(int(os.environ.get("ROUNDS", 10))):
        try:
            llm.generate(PROMPT, **OPTIONS)  # after which all are inside the `try`
            if RANK == 0:
                delay = random.uniform(0.01, 0.05)
                threading.Timer(delay, os.killpg, [processes[0], signal.SIGINT]).start()
            for length in itertools.cycle([1, 8]):
                llm.generate(PROMPT, max_new_tokens=length, ignore_eos=True)
        except KeyboardInterrupt:
            assert llm.generate(PROMPT, **OPTIONS) == expected


def disagreements(source):
    from sharktank_like.runtime import channel

    channel.SECONDS_OF_GRACE, channel.SECONDS_OF_DEADLOCK = 0.2, 1
    llm = load(source)
    expected = llm.generate(PROMPT, **OPTIONS)

    def generate(prompt=PROMPT):
        return llm.generate(prompt, **OPTIONS)

    def recover():
        barrier()  # so no error may depend on another process making its next call
        assert generate() == expected

    assert "is not the same in every process" in error_of(generate, [5 + RANK])
    recover()

    assert "token 999 is outside" in error_of(generate, [999 if RANK == 1 else 5])
    recover()

    assert "token 999 is outside" in error_of(generate, [999])
    time.sleep(1.5 * (RANK == 1))  # a process that is merely late
    assert generate() == expected

    for leave in ("close", "keep"):
        stream = llm.stream(PROMPT, **OPTIONS)
        next(stream)
        if RANK != 0:
            assert ("not the same" if leave == "keep" else "was closed") in error_of(list, stream)
        elif leave == "keep":
            assert "not the same" in error_of(generate, [5])
        else:
            stream.close()
        recover()

    if RANK == 1:
        session = llm._engine.sessions[0]
        session.new_caches = lambda _: type(session).new_caches(session, 2**40)
    assert "out of memory" in error_of(generate)
    vars(llm._engine.sessions[0]).pop("new_caches", None)
    recover()

    if RANK != 0:
        assert "has died or does not answer" in error_of(generate)


def growing_cache(source):
    from sharktank_like.runtime import generation

    llm, options = load(source), {"max_new_tokens": 70, "temperature": 1, "seed": RANK}
    expected = llm.generate(PROMPT, ignore_eos=True, **options)
    generation.NEW_TOKENS_AT_FIRST = 0
    assert llm.generate(PROMPT, ignore_eos=True, **options) == expected
    assert llm.logits(PROMPT)[-1].argmax() == llm.generate(PROMPT, **OPTIONS)[0]


def fork_in_a_pipeline(source):
    llm = load(source)
    expected, stream = llm.generate(PROMPT, **OPTIONS), llm.stream(PROMPT, **OPTIONS)
    first = next(stream)

    def refused():
        assert "spawn" in error_of(llm.generate, PROMPT)
        assert "spawn" in error_of(load, source)
        assert "spawn" in error_of(next, stream)

    in_child(refused)
    assert [first, *stream] == expected


if __name__ == "__main__":
    name, source = sys.argv[1:]
    globals()[name](source)
