"""The most tokens/s that this machine's memory and arithmetic allow."""

import json
import subprocess
from pathlib import Path

from benchmarks.speed.runners import Work
from sharktank_like.support import irpa


class Limits:
    def __init__(self, folder: Path, threads: int) -> None:
        self._command = [folder / "limits", str(threads)]
        flags = ["-O3", "-march=native", "-fopenmp", "-ffp-contract=fast"]
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", *flags, source, "-o", self._command[0]], check=True)

    def measure(self) -> tuple[float, float]:
        """Bytes read per second, and f32 FLOP per second."""
        bandwidth, rate = map(float, subprocess.check_output(self._command).split())
        return bandwidth, rate


def tokens_per_second(work: Work, bundle: Path, checkpoint: Path, limits: tuple[float, float]):
    """Decode reads the weights and the cache once per step. Prefill multiplies."""
    config = json.loads((checkpoint / "config.json").read_text())
    width, blocks = config["hidden_size"], config["num_hidden_layers"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    if work.is_prefill:
        weights = width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
        return limits[1] / (2 * blocks * (weights + width * work.prompt_tokens))
    cache = 2 * blocks * 2 * kv_width * (work.prompt_tokens + work.new_tokens / 2)
    return limits[0] / (_bytes_per_step(bundle) / work.sequences + cache)


def _bytes_per_step(bundle: Path) -> int:
    """Of an embedding table that is not also the head, a step reads only one row."""
    sizes = {name: entry.size for name, entry in irpa.read(bundle / "parameters.irpa").items()}
    is_tied = not any(name.startswith("output.weight") for name in sizes)
    return sum(size for name, size in sizes.items() if is_tied or "token_embd" not in name)
