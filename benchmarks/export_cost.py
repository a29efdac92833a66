"""CPU time to export a tiny model at two depths, and to export and compile a real one."""

import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEPTHS, PAIRS = (4, 64), 5


def cpu_seconds(*arguments: object) -> float:
    """Of one command and its children, Python's start included."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "sharktank_like", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def write_tiny_model(folder: Path, depth: int) -> Path:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=depth, num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")

        def export(source: object) -> float:
            return cpu_seconds("export", source, "-o", bundle, "--scheme", "fp8")

        sources = [write_tiny_model(Path(scratch, str(depth)), depth) for depth in DEPTHS]
        pairs = [[export(source) for source in sources] for _ in range(PAIRS)]
        for depth, times in zip(DEPTHS, zip(*pairs, strict=True), strict=True):
            print(f"export, {depth} layers: {statistics.median(times):.2f} CPU-seconds")
        print(f"ratio: {statistics.median(deep / shallow for shallow, deep in pairs):.2f}")
        print(f"{MODEL}, quantize and export: {export(MODEL):.1f} CPU-seconds")
        print(f"{MODEL}, compile: {cpu_seconds('compile', bundle):.1f} CPU-seconds")


if __name__ == "__main__":
    main()
