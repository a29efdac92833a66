"""The sides. Each takes some work, does it greedily, and returns its tokens/s."""

import json
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import numpy as np
import torch
import transformers

import sharktank_like as stl

CONTEXT = 4096


@dataclass(frozen=True)
class Work:
    name: str
    prompt_tokens: int
    new_tokens: int = 0
    sequences: int = 1

    @property
    def is_prefill(self) -> bool:
        return self.new_tokens == 0

    def prompts(self) -> list[list[int]]:
        shape = (self.sequences, self.prompt_tokens)
        return np.random.default_rng(0).integers(100, 4000, shape).tolist()

    def speed(self, start: float, prefilled: float, end: float) -> float:
        if self.is_prefill:
            return self.prompt_tokens / (prefilled - start)
        return self.sequences * self.new_tokens / (end - prefilled)


@llama_cpp.llama_log_callback
def _silence(level, text, data) -> None:
    pass


llama_cpp.llama_log_set(_silence, None)


def timed(side: Callable[[Work], float], work: Work) -> float:
    time.sleep(0.1)  # lets the other side's threads stop spinning
    return side(work)


class Ours:
    def __init__(self, bundle: Path, threads: int) -> None:
        self._llm = stl.LLM(bundle, threads=threads)
        self._llm.generate([1], max_new_tokens=2)  # pages the weights in

    def __call__(self, work: Work) -> float:
        prompts, options = (
            work.prompts(),
            {"ignore_eos": True, "max_new_tokens": work.new_tokens + 1},
        )
        start = time.perf_counter()
        if work.sequences == 1:
            arrivals = [time.perf_counter() for _ in self._llm.stream(prompts[0], **options)]
            return work.speed(start, arrivals[0], arrivals[-1])
        self._llm.generate(prompts, max_new_tokens=1)  # a batch is not streamed, so time it twice
        prefill = time.perf_counter() - start
        self._llm.generate(prompts, **options)
        return work.speed(start, start + 2 * prefill, time.perf_counter())


class LlamaCpp:
    """Through its C API, which spares it the Python wrapper's copies and its sampler chain."""

    def __init__(self, path: Path, threads: int, sequences: int, flash_attention: bool) -> None:
        self._model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = CONTEXT
        options.n_threads = options.n_threads_batch = threads
        options.n_seq_max, options.flash_attn_type = sequences, int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        self._batch, self._prefilled = llama_cpp.llama_batch_init(CONTEXT, 0, 1), None
        vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        self._vocabulary_size = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self._feed([[1]], 0)  # pages the weights in

    def __call__(self, work: Work) -> float:
        """For decode, a prompt that is still in the cache is not read again."""
        kept = work.prompt_tokens - 1 if work == self._prefilled and not work.is_prefill else 0
        memory = llama_cpp.llama_get_memory(self._context)
        if not kept or not llama_cpp.llama_memory_seq_rm(memory, -1, kept, -1):
            kept = 0  # a recurrent state cannot go back
            llama_cpp.llama_memory_clear(memory, False)
        start = time.perf_counter()
        tokens = self._feed([prompt[kept:] for prompt in work.prompts()], kept)
        self._prefilled, prefilled = work, time.perf_counter()
        for step in range(work.new_tokens):
            tokens = self._feed(tokens, work.prompt_tokens + step)
        return work.speed(start, prefilled, time.perf_counter())

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def _feed(self, rows: list[list[int]], start: int) -> list[list[int]]:
        batch, length = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * length
        for at in range(batch.n_tokens):
            row, column = divmod(at, length)
            batch.token[at], batch.pos[at] = rows[row][column], start + column
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
            batch.logits[at] = column == length - 1
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        last = range(length - 1, batch.n_tokens, length)
        logits = (llama_cpp.llama_get_logits_ith(self._context, at) for at in last)
        return [[int(np.ctypeslib.as_array(p, (self._vocabulary_size,)).argmax())] for p in logits]


def fastest_llama_cpp(path: Path, work: Work, threads: int, choices: dict[Work, bool]) -> LlamaCpp:
    """Flash attention helps with some work and not with other, so each kind of work tries both."""
    if work in choices:
        return LlamaCpp(path, threads, work.sequences, choices[work])
    peers = {flash: LlamaCpp(path, threads, work.sequences, flash) for flash in (True, False)}
    choices[work] = max(peers, key=lambda flash: timed(peers[flash], work))
    peers[not choices[work]].close()
    return peers[choices[work]]


class IkLlamaCpp:
    """Through its `llama-bench`, which takes one sequence, and does not even pick tokens."""

    def __init__(self, program: Path, path: Path, threads: int, repacks: bool) -> None:
        self._command = [program, "-m", path, "-t", threads, "-rtr", int(repacks), "-r", 1]

    def __call__(self, work: Work) -> float:
        sizes = ["-p", work.prompt_tokens]
        if not work.is_prefill:
            sizes = ["-p", 0, "-gp", f"{work.prompt_tokens},{work.new_tokens}"]
        command = [*self._command, *sizes, "-n", 0, "-o", "json"]
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        return json.loads(run.stdout[run.stdout.index("[\n") :])[0]["avg_ts"]


def fastest_ik_llama_cpp(program: Path, path: Path, work: Work, threads: int) -> IkLlamaCpp:
    peers = [IkLlamaCpp(program, path, threads, repacks) for repacks in (True, False)]
    return max(peers, key=lambda peer: timed(peer, work))


class Transformers:
    """In float32, which every CPU has fast products for."""

    def __init__(self, checkpoint: Path, threads: int) -> None:
        torch.set_num_threads(threads)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=torch.float32
        )

    @torch.inference_mode()
    def __call__(self, work: Work) -> float:
        start = time.perf_counter()
        output = self._model(torch.tensor(work.prompts()), logits_to_keep=1)
        prefilled = time.perf_counter()
        for _ in range(work.new_tokens):
            output = self._model(output.logits.argmax(-1), past_key_values=output.past_key_values)
        return work.speed(start, prefilled, time.perf_counter())
