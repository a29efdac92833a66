"""Times prefill and decode, or the call of a torch module."""

import resource
import statistics
import sys
import time
from dataclasses import dataclass

import numpy as np

from sharktank_like.bundle.example import read_example
from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.manifest import FORWARD
from sharktank_like.runtime.calls import Engine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.generation import generate
from sharktank_like.runtime.module import CompiledModule, run_flat
from sharktank_like.runtime.request import Request
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import track


@dataclass(frozen=True)
class Speed:
    prompt_tokens: int
    new_tokens: int
    batch_size: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    peak_memory_bytes: int


@dataclass(frozen=True)
class CallSpeed:
    shapes: dict[str, tuple[int, ...]]
    seconds_per_call: float
    peak_memory_bytes: int


def measure_calls(
    bundle: Bundle, placement: Placement, batch_size: int | None, length: int | None, repeats: int
) -> CallSpeed:
    """On the example, whose first and second axes are cut or repeated to the sizes asked for."""
    module, arrays = CompiledModule(bundle.folder, **vars(placement)), read_example(bundle)[0]
    ports = bundle.manifest.stages[0].entries[FORWARD].arguments
    for axis, (flag, size) in enumerate(
        {"--batch-size": batch_size, "--prompt-tokens": length}.items()
    ):
        names = [port.shape[axis] for port in ports if len(port.shape) > axis]
        if size is None or names[:1] == [size]:
            continue
        if not names or not isinstance(names[0], str):
            raise InputError(f"{flag} needs a module whose axis {axis} was dynamic at export")
        for number, port in enumerate(ports):
            for own in (n for n, name in enumerate(port.shape) if name == names[0]):
                arrays[number] = arrays[number].take(range(size), own, mode="wrap")
    times = []
    for _ in track(range(repeats + 1), "Timing"):
        start = time.perf_counter()
        run_flat(module, arrays)
        times.append(time.perf_counter() - start)
    labels = bundle.require_torch_module().argument_labels
    shapes = {label: array.shape for label, array in zip(labels, arrays, strict=True)}
    return CallSpeed(shapes, statistics.median(times[1:]), _peak_memory())


def measure_speed(
    engine: Engine, prompt_tokens: int | None, new_tokens: int | None, batch_size: int, repeats: int
) -> Speed:
    """Medians over `repeats` greedy generations from random prompts, after one to warm up."""
    limits = engine.limits
    prompt_tokens = prompt_tokens or min(128, max(1, limits.max_seq_len // 2))
    new_tokens = new_tokens or min(64, max(1, limits.max_seq_len - prompt_tokens))
    if prompt_tokens + new_tokens > limits.max_seq_len:
        raise InputError(
            f"{prompt_tokens} + {new_tokens} tokens are past the context of {limits.max_seq_len}"
        )
    if limits.batch_size("decode", batch_size) < batch_size:
        raise InputError(f"to decode {batch_size} together, export with --bs-decode {batch_size}")
    prompts = np.random.default_rng(0).integers(
        0, limits.vocabulary_size, (batch_size, prompt_tokens)
    )
    prefill_times, decode_times = [], []
    for _ in track(range(repeats + 1), "Timing"):
        requests = [Request(prompt, new_tokens + 1) for prompt in prompts.tolist()]
        start = time.perf_counter()
        arrivals = [time.perf_counter() for _ in generate(engine, requests)]
        prefill_times.append(arrivals[batch_size - 1] - start)
        decode_times.append(arrivals[-1] - arrivals[batch_size - 1])
    return Speed(
        prompt_tokens,
        new_tokens,
        batch_size,
        batch_size * prompt_tokens / statistics.median(prefill_times[1:]),
        batch_size * new_tokens / statistics.median(decode_times[1:]),
        _peak_memory(),
    )


def _peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
