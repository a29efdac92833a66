"""Checks the numbers of the modules in this folder, and times each kernel and the whole model."""

import argparse
import functools
import json
import statistics
import sys
import time
from importlib import util
from pathlib import Path

import iree.runtime as rt
import numpy as np

from benchmarks.gpu_speed.reference import (
    TOLERANCE,
    Reference,
    Weights,
    dtype_of,
    random_array,
    worst_error,
)
from sharktank_like.bundle.manifest import Probe, Stage
from sharktank_like.runtime.calls import Call, Span
from sharktank_like.runtime.drivers import Devices, search_gpus
from sharktank_like.runtime.session import Program, Session
from sharktank_like.runtime.transfers import TYPES, Transfers
from sharktank_like.support import records
from sharktank_like.support.errors import InputError

BANDWIDTHS = {"H100 80GB HBM3": 3350, "H200": 4800, "4090": 1008, "MI300X": 5300, "MI35": 8000}
"""The vendors' figures in GB/s, by a part of the card's name."""
CHECKED_TOKENS = 160  # more than one tile of rows
AS_PROBED = 1e-4


class Model:
    def __init__(self, folder: Path, gpu: int) -> None:
        self.description = described = json.loads((folder / "description.json").read_text())
        self.config = json.loads((folder.parent / "config.json").read_text())
        found = search_gpus(described["driver"])
        if gpu >= len(found.gpus):
            raise InputError(f"there is no {described['driver']}://{gpu} ({found.problem})")
        self.devices, self.folder = Devices(described["driver"], (gpu,)), folder
        stage = records.from_json(Stage, described["stage"], "stage")
        self.weights = Weights(stage.devices[0].parameters, described["frequencies"])
        index = rt.ParameterIndex()
        for name in self.weights.types:
            index.add_buffer(name, self.weights.array(name).reshape(-1).view(np.uint8))
        program = Program(folder / "model.vmfb", {"model": index}, self.devices)
        self.session = Session(stage, program, "bfloat16")
        self.pages = range(1, 2 + described["tokens"] // described["stride"])
        self.caches = self.session.new_caches(1 + len(self.pages))
        generator = np.random.default_rng(0)
        self.tokens = generator.integers(0, self.config["vocab_size"], described["tokens"] + 1)

    def call(self, start: int, stop: int) -> Call:
        span = Span(self.tokens[start:stop], start, self.pages)
        return Call.of("decode" if start else "prefill", [span], 1, self.description["stride"])

    def run(self, call: Call, *, best_only: bool = False) -> np.ndarray:
        return self.session.run(call, call.tokens, self.caches, best_only=best_only)[0]

    def check(self) -> dict:
        """A prefill and a step of decode: every step of the probe, and then the shipped entry."""
        reference = Reference(self.weights, self.description, self.config["num_hidden_layers"])
        length, steps, as_probed = min(CHECKED_TOKENS, self.description["tokens"]), {}, 0.0
        for start, stop in ((0, length), (length, length + 1)):
            call = self.call(start, stop)
            tap = self._probe(call, stop - start)
            errors = reference.errors(self.tokens[start:stop], start, tap)
            steps |= {f"{call.kind} {name}": error for name, error in errors.items()}
            as_probed = max(as_probed, worst_error(self.run(call)[0], tap("output")))
        worst = max(steps, key=steps.get)
        return {
            "passed": steps[worst] <= TOLERANCE and as_probed <= AS_PROBED,
            "worst_step": worst,
            "error": steps[worst],
            "tolerance": TOLERANCE,
            "error_as_probed": as_probed,
        }

    def _probe(self, call: Call, count: int):
        name, program = f"probe_{call.entry}", self.session.program
        transfers, first, taps = Transfers(program.devices[0]), call.tokens, {}
        while name:
            probe = records.from_json(Probe, self.description["probes"][name], name)
            ports = probe.signature.arguments[:-1]
            arrays = [first, *(getattr(call, port.name) for port in ports[1:])]
            dtypes = [port.dtype for port in probe.signature.results]
            with program.in_use():
                views = transfers.upload(arrays, [port.dtype for port in ports])
                results = transfers.download(program.invoke(name, [*views, *self.caches]), dtypes)
            for step, (piece,) in probe.taps.items():
                whole = results[piece.result].view(dtype_of(dtypes[piece.result]))
                taps[step] = whole, piece.columns.span
            name, first = probe.continued_by, results[0]

        def tap(step: str) -> np.ndarray:
            whole, span = taps[step]
            return whole[0, :count, span.start : span.stop].astype(np.float32)

        return tap


def interleave(contenders: dict, repeats: int) -> dict:
    """Median seconds of each function, taking turns, after a round to warm up."""
    times = {name: [] for name in contenders}
    for _ in range(1 + repeats):
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def time_kernels(model: Model, peers, repeats: int) -> list[dict]:
    """A launch's time is that of many less that of one, which takes off the cost of a call."""
    program, rows = Program(model.folder / "kernels.vmfb", {}, model.devices), []
    count = model.description["launches"]
    for kernel in model.description["kernels"]:
        with program.in_use():
            views = upload_arguments(model, kernel, Transfers(program.devices[0]))

        def call(suffix: str, views=views, entry=kernel["entry"]) -> None:
            with program.in_use():
                program.invoke(f"{entry}_{suffix}", views)

        contenders = {suffix: functools.partial(call, suffix) for suffix in ("once", "often")}
        if peer := peers and peers.kernel(kernel, 1 + count):
            contenders |= {"peer once": peers.kernel(kernel, 1)[1], "peer often": peer[1]}
        seconds = interleave(contenders, repeats)
        row = {key: kernel[key] for key in ("phase", "kernel")}
        row["microseconds"] = (seconds["often"] - seconds["once"]) / count * 1e6
        if peer:
            theirs = (seconds["peer often"] - seconds["peer once"]) / count * 1e6
            row |= {"peer": peer[0], "peer_microseconds": theirs}
            row["speed_over_peer"] = theirs / row["microseconds"]
        rows.append(row)
    return rows


def upload_arguments(model: Model, kernel: dict, transfers: Transfers) -> list:
    tokens, is_decode = model.description["tokens"], kernel["phase"] == "decode"
    batch = {
        "start_positions": [tokens if is_decode else 0],
        "seq_lens": [tokens + is_decode],
        "page_ids": [list(model.pages)],
    }
    views = []
    for argument in kernel["arguments"]:
        name, dtype, copies = argument["name"], argument["dtype"], argument["copies"]
        array = (
            np.array(batch[name]) if name in batch else random_array(name, dtype, argument["shape"])
        )
        views += transfers.upload([array.view(TYPES[dtype][1])] * copies, [dtype] * copies)
    return views


def time_model(model: Model, peers, repeats: int, bandwidth: float | None) -> dict:
    """Decode is one greedy step after the prompt, with its arguments' and its token's transfers."""
    tokens, result = model.description["tokens"], {}
    for phase, start, stop in (("prefill", 0, tokens), ("decode", tokens, tokens + 1)):
        call = model.call(start, stop)
        contenders = {phase: functools.partial(model.run, call, best_only=True)}
        if peers:
            theirs = contenders[f"torch_{phase}"] = peers.model(model.tokens[start:stop], start)
            logits = theirs().float().cpu().numpy()
            result[f"torch_{phase}_logits_differ_by"] = worst_error(model.run(call)[0], logits)
        for name, seconds in interleave(contenders, repeats).items():
            result[f"{name}_tokens_per_second"] = (stop - start) / seconds
    read = [name for name in model.weights.types if not name.startswith("token_embd")]
    size = sum(model.weights.array(name).nbytes for name in read) + model.caches[0].byte_length
    speed = result["decode_gigabytes_per_second"] = size * result["decode_tokens_per_second"] / 1e9
    return result | {"decode_share_of_bandwidth": bandwidth and speed / bandwidth}


def open_peers(model: Model, device: str | None, gpu: int):
    if device == "none" or (device is None and util.find_spec("torch") is None):
        return None
    import torch

    from benchmarks.gpu_speed.peers import Peers

    if device is None and not torch.cuda.is_available():
        print("notice: this torch has no GPU, so there are no peers", file=sys.stderr)
        return None
    if device is None:
        torch.cuda.set_device(gpu)
    return Peers(device or f"cuda:{gpu}", model.weights, model.description, model.config)


def measure(folder: Path, args: argparse.Namespace) -> dict:
    model = Model(folder, args.gpu)
    card, numbers = model.devices.describe(), model.check()
    known = next((speed for part, speed in BANDWIDTHS.items() if part in card), None)
    peers = open_peers(model, args.torch_device, args.gpu)
    whole = time_model(model, peers, args.repeats, args.bandwidth or known)
    kernels = time_kernels(model, peers, args.repeats)
    return {"card": card, "numbers": numbers, "model": whole, "kernels": kernels}


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=int, default=0, help="which one (default: 0)")
    parser.add_argument("--repeats", type=int, default=20, help="of each timing (default: 20)")
    parser.add_argument("--bandwidth", type=float, help="the card's, in GB/s, if it is not known")
    parser.add_argument(
        "--torch-device", choices=("cpu", "none"), help="for the peers (default: the same GPU)"
    )
    args = parser.parse_args()
    if args.repeats < 1 or args.gpu < 0:
        parser.error("--repeats is 1 or more, and --gpu 0 or more")
    try:
        report = {name: measure(folder / name, args) for name in ("fp8", "bf16")}
    except InputError as error:
        parser.exit(2, f"error: {error}\n")
    fp8, bf16 = report["fp8"], report["bf16"]
    speeds = ("prefill_tokens_per_second", "decode_tokens_per_second")
    report["fp8_over_bf16"] = {key: fp8["model"][key] / bf16["model"][key] for key in speeds}
    print(json.dumps(report, indent=2))
    sys.exit(0 if fp8["numbers"]["passed"] and bf16["numbers"]["passed"] else 1)
