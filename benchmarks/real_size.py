"""Time and anonymous memory at a real size, that of OpenLLaMA-3B."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch

OPENLLAMA_3B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 3200,
    "intermediate_size": 8640,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def write_checkpoint(folder: Path, block_count: int) -> None:
    """Every block has the same random weights, which saves time and changes no cost."""
    width, hidden, vocabulary = (
        OPENLLAMA_3B[f"{n}_size"] for n in ("hidden", "intermediate", "vocab")
    )

    def random(*shape: int) -> torch.Tensor:
        return (torch.randn(shape) * shape[-1] ** -0.5 + (len(shape) == 1)).half()

    block = {
        **{f"self_attn.{name}_proj": random(width, width) for name in "qkvo"},
        **{f"mlp.{name}_proj": random(hidden, width) for name in ("gate", "up")},
        **{f"{name}_layernorm": random(width) for name in ("input", "post_attention")},
        "mlp.down_proj": random(width, hidden),
    }
    ends = {name: random(vocabulary, width) for name in ("model.embed_tokens", "lm_head")}
    blocks = [{f"model.layers.{n}.{k}": t for k, t in block.items()} for n in range(block_count)]
    folder.mkdir(parents=True)
    for number, tensors in enumerate([ends | {"model.norm": random(width)}, *blocks]):
        named = {f"{name}.weight": tensor for name, tensor in tensors.items()}
        safetensors.torch.save_file(named, folder / f"model-{number}.safetensors")
    (folder / "config.json").write_text(
        json.dumps(OPENLLAMA_3B | {"num_hidden_layers": block_count})
    )


def measure(label: str, *command: object) -> None:
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([str(word) for word in command], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, anonymous_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    print(f"| {label} | {time.perf_counter() - start:.0f} s | {peak / 2**30:.2f} GiB |", flush=True)


def anonymous_bytes(process: int | str) -> int:
    """Its children included."""
    with suppress(OSError, IndexError):
        own = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[0]
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        return int(own) * 1024 + sum(map(anonymous_bytes, children))
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, with room for 30 GB")
    cases = ["quantize", "build"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--blocks", nargs="+", type=int, default=[26, 52])
    args = parser.parse_args()
    ours, out = (sys.executable, "-m", "sharktank_like"), args.folder / "out"

    for count in args.blocks:
        source, label = args.folder / f"{count}-blocks", f"{count} blocks"
        write_checkpoint(source, count)
        # Whichever came first would otherwise pay for reading the disk.
        subprocess.run(["cat", *source.iterdir()], stdout=subprocess.DEVNULL, check=True)
        if "quantize" in args.cases:
            measure(f"Copy {label}", "cp", "--recursive", "--reflink=never", source, out)
            shutil.rmtree(out)
            measure(f"Quantize {label}", *ours, "quantize", source, "-o", out)
            out.unlink()
            measure(f"Export {label}", *ours, "export", source, "-o", out, "--scheme=fp8")
            shutil.rmtree(out)
        if "build" in args.cases:
            measure(f"Build {label}", *ours, "build", source, "-o", out)
            shutil.rmtree(out)
        shutil.rmtree(source)


if __name__ == "__main__":
    main()
