"""Runs a bundle on its device, and reports its agreement with eager torch and its tokens/s.

    python benchmarks/gpu_check.py record BUNDLE eager.npz    # where sharktank-like is installed
    python benchmarks/gpu_check.py check BUNDLE eager.npz     # needs iree-base-runtime and numpy

This one file is all that the second machine needs beside the bundle and the recording.
"""

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import iree.runtime as rt
import numpy as np

DRIVERS = {"gfx": "hip", "sm_": "cuda", "vulkan": "vulkan", "cpu": "local-task"}
TYPES = {  # IREE's, and the size
    "float32": (rt.HalElementType.FLOAT_32, 4),
    "float16": (rt.HalElementType.FLOAT_16, 2),
    "bfloat16": (rt.HalElementType.BFLOAT_16, 2),
    "float8_e4m3fn": (rt.HalElementType.FLOAT_8_E4M3_FN, 1),
    "float8_e4m3fnuz": (rt.HalElementType.FLOAT_8_E4M3_FNUZ, 1),
    "float8_e5m2": (rt.HalElementType.FLOAT_8_E5M2, 1),
    "int8": (rt.HalElementType.INT_8, 1),
}
ON_DEVICE = {"memory_type": rt.MemoryType.DEVICE_LOCAL, "allowed_usage": rt.BufferUsage.DEFAULT}
ON_HOST = {
    "memory_type": int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE),
    "allowed_usage": int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED),
}
LIBRARIES = {  # the name that IREE looks for, and the versions that may be there instead
    "cuda": ("libcuda.so", ".1"),
    "hip": ("libamdhip64.so", ".7", ".6"),
}


def record(folder: Path, path: Path, prompt_tokens: int, new_tokens: int) -> None:
    """Eager's logits along its own continuation, with the bundle's types and with no rounding."""
    import sharktank_like as stl
    from sharktank_like.bundle.folder import Bundle
    from sharktank_like.types.quantizers import Quantizer
    from sharktank_like.validation.divergence import is_conclusive, limit_for
    from sharktank_like.validation.reference import find_reference
    from sharktank_like.validation.scenario import choose_prompt

    bundle = Bundle(folder)
    dataset = find_reference(bundle, None).to_dataset()
    prompt = np.resize(choose_prompt(bundle, None), prompt_tokens).tolist()
    eager = stl.LLM(dataset, activation_dtype=bundle.manifest.activation_dtype)
    tokens = prompt + eager.generate(prompt, max_new_tokens=new_tokens, ignore_eos=True)
    logits = eager.logits(tokens)[prompt_tokens - 1 :]
    dataset.transform(lambda leaf: None if isinstance(leaf, Quantizer) else leaf)
    unrounded = stl.LLM(dataset).logits(tokens)[prompt_tokens - 1 :]
    limit = limit_for(logits.numpy(), divergences(unrounded, logits))
    conclusive = is_conclusive(limit, divergences(logits, 0 * logits).mean())
    np.savez(path, tokens=tokens, logits=logits, limit=limit, conclusive=conclusive)


def check(folder: Path, path: Path, repeats: int) -> dict:
    """Feeds the recorded tokens, so that one different choice does not spoil the rest."""
    recorded, module = np.load(path), Module(folder)
    tokens, expected = recorded["tokens"], recorded["logits"]
    prompt_length = len(tokens) - len(expected) + 1
    pages = np.arange(1, 2 + len(tokens) // module.stride)
    caches, timings = module.new_caches(1 + len(pages)), []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        logits = [module.run("prefill_bs1", tokens[:prompt_length], 0, pages, caches)]
        prefilled = time.perf_counter()
        for at in range(prompt_length, len(tokens)):
            logits.append(module.run("decode_bs1", tokens[at : at + 1], at, pages, caches))
        timings.append((prefilled - start, time.perf_counter() - prefilled))
    prefill, decode = (statistics.median(times) for times in zip(*timings[1:], strict=True))
    error, tolerance = float(divergences(expected, logits).mean()), float(recorded["limit"])
    return {
        "device": module.device_name,
        "passed": error <= tolerance,
        "conclusive": bool(recorded["conclusive"]),
        "error": error,
        "tolerance": tolerance,
        "top1_agreement": float(np.mean(np.argmax(logits, -1) == expected.argmax(-1))),
        "prefill_tokens_per_second": prompt_length / prefill,
        "decode_tokens_per_second": (len(tokens) - prompt_length) / decode,
    }


def divergences(reference, logits):
    """KL(reference ‖ logits) of each row, in nats."""
    rows = np.array([np.asarray(reference), np.asarray(logits)], np.float64)
    expected, got = rows - np.logaddexp.reduce(rows, -1, keepdims=True)
    return (np.exp(expected) * (expected - got)).sum(-1)


def loads(library: str) -> bool:
    try:
        return bool(ctypes.CDLL(library))
    except OSError:
        return False


def name_library(name: str, *versions: str) -> None:
    """Where only a versioned library is there, runs this script again with a link to it."""
    if loads(name) or not any(loads(name + version) for version in versions):
        return
    mapped = Path("/proc/self/maps").read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).symlink_to(next(m[m.index("/") :] for m in mapped if f"/{name}" in m))
        searched = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
        again = subprocess.run(
            sys.orig_argv, executable=sys.executable, env=os.environ | {"LD_LIBRARY_PATH": searched}
        )
    raise SystemExit(again.returncode)


class Module:
    opened = []  # noqa: RUF012 (IREE crashes if a buffer outlives its device)

    def __init__(self, folder: Path) -> None:
        self.manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
        options, (self.stage, *later) = self.manifest["options"], self.manifest["stages"]
        if (
            later
            or options["top_k"]
            or {"prefill_bs1", "decode_bs1"} - self.stage["entries"].keys()
        ):
            raise SystemExit("this takes one stage, with prefill_bs1 and decode_bs1 and no --top-k")
        self.stride = options["block_seq_stride"]
        self._open_devices()
        instance, providers = rt.VmInstance(), []
        for device in self.stage["devices"]:
            index = rt.ParameterIndex()
            index.load(str(folder / device["archive"]))
            providers.append(index.create_provider(scope=device["scope"]))
        self.module = rt.VmModule.copy_buffer(instance, (folder / self.stage["vmfb"]).read_bytes())
        parameters = rt.create_io_parameters_module(instance, *providers)
        hal = rt.create_hal_module(instance, devices=self.devices)
        self.context = rt.VmContext(instance, modules=[parameters, hal, self.module])

    def _open_devices(self) -> None:
        target, count = self.manifest["target"], len(self.stage["devices"])
        name = next(driver for start, driver in DRIVERS.items() if target.startswith(start))
        if name == "cuda" and count > 1:
            raise SystemExit(
                "IREE alone cannot use several CUDA GPUs; run `sharktank-like validate`"
            )
        self.host_cached = int(rt.MemoryType.HOST_CACHED) if name in LIBRARIES else 0
        if name in LIBRARIES:
            name_library(*LIBRARIES[name])
        try:
            driver = rt.get_driver(name)
            found = driver.query_available_devices() * (count if name == "local-task" else 1)
        except (RuntimeError, ValueError) as error:
            raise SystemExit(f"this bundle needs {name}, which does not start: {error}") from None
        if len(found) < count:
            raise SystemExit(f"this bundle needs {count} {name} devices; there are {len(found)}")
        self.devices = [driver.create_device(each) for each in found[:count]]
        self.device_name = found[0]["name"]
        self.opened.append(self.devices)

    def new_caches(self, page_count: int) -> list:
        element, size = TYPES[self.manifest["kv_cache_dtype"]]
        caches = []
        for record, device in zip(self.stage["devices"], self.devices, strict=True):
            shape = [page_count, record["page_elements"]]
            bytes_ = shape[0] * shape[1] * size
            buffer = device.allocator.allocate_buffer(**ON_DEVICE, allocation_size=bytes_)
            caches.append(rt.HalBufferView(buffer, shape, element))
        return caches

    def run(self, entry: str, tokens, start: int, pages, caches: list):
        stop, device = start + len(tokens), self.devices[0]
        padding = 0 if entry.startswith("decode") else -len(tokens) % self.stride
        given = {
            "tokens": np.pad(tokens, (0, padding))[None],
            "start_positions": [start],
            "seq_lens": [stop],
            "page_ids": pages[None, : -(-stop // self.stride)],
        }
        arguments, results = rt.VmVariantList(8), rt.VmVariantList(1)
        for port in self.stage["entries"][entry]["arguments"][: len(given)]:
            array, i64 = np.array(given[port["name"]], np.int64), rt.HalElementType.INT_64
            arguments.push_ref(
                device.allocator.allocate_buffer_copy(
                    **ON_DEVICE, device=device, buffer=array, element_type=i64
                )
            )
        for cache in caches:
            arguments.push_ref(cache)
        self.context.invoke(self.module.lookup_function(entry), arguments, results)
        view = results.get_as_object(0, rt.HalBufferView)
        memory = ON_HOST | {"memory_type": ON_HOST["memory_type"] | self.host_cached}
        host = device.allocator.allocate_buffer(**memory, allocation_size=view.byte_length)
        done = device.create_semaphore(0)
        device.queue_copy(
            view.get_buffer(), host, *(rt.HalFence.create_at(done, n) for n in (0, 1))
        )
        done.wait(1)
        return host.map().asarray(view.shape, np.dtype(np.float32))[0, 0].copy()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=("record", "check"))
    parser.add_argument("bundle", type=Path)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--prompt-tokens", type=int, default=128, help="to record")
    parser.add_argument("--new-tokens", type=int, default=64, help="to record")
    parser.add_argument("--repeats", type=int, default=5, help="to check")
    args = parser.parse_args()
    if args.action == "record":
        record(args.bundle, args.recording, args.prompt_tokens, args.new_tokens)
        return
    result = check(args.bundle, args.recording, args.repeats)
    print(json.dumps(result, indent=2), flush=True)
    os._exit(0 if result["passed"] else 1)  # IREE may crash while Python frees its devices


if __name__ == "__main__":
    main()
