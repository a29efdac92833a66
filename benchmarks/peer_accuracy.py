"""The KL divergence of llama.cpp's mixes, made with an importance matrix, by `accuracy`'s method.

It needs `llama-imatrix` and `llama-quantize`. Their files run in eager torch, so llama.cpp's own
rounding of activations is not counted against them. The embedding stays in bf16, as ours does.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import gguf

from benchmarks.accuracy import (
    CALIBRATION_WINDOWS,
    WINDOW,
    WINDOWS,
    Remembered,
    add_common_arguments,
    record,
)
from benchmarks.write_gguf import write_gguf
from sharktank_like.checkpoints.hf.hub import download
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_engine
from sharktank_like.runtime.perplexity import measure_perplexity
from sharktank_like.support.files import read_text

MIXES = "Q2_K Q3_K_M Q3_K_L IQ4_XS IQ4_NL Q4_0 Q4_1 Q4_K_S Q4_K_M Q5_0 Q5_K_M Q6_K Q8_0"


def bits_per_weight(path: Path) -> float:
    tensors = gguf.GGUFReader(path).tensors
    matrices = [t for t in tensors if t.name.startswith("blk.") and len(t.shape) > 1]
    return 8 * sum(int(t.n_bytes) for t in matrices) / sum(int(t.n_elements) for t in matrices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--programs", type=Path, required=True, help="llama.cpp's bin folder")
    parser.add_argument("--mixes", nargs="+", default=MIXES.split())
    parser.add_argument("--threads", default="2")
    args = parser.parse_args()

    def run(program: str, *words: object) -> None:
        subprocess.run([args.programs / program, *map(str, words)], check=True, capture_output=True)

    text, baseline = read_text(args.text), Remembered(open_engine(args.model, Placement()))
    print("| Mix | Bits | Perplexity | KL | Top-1 |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        floats, matrix = Path(scratch, "floats.gguf"), Path(scratch, "importance.gguf")
        write_gguf(download(args.model), floats, "F32")
        sizes = "-c", WINDOW, "--chunks", CALIBRATION_WINDOWS, "-t", args.threads
        run("llama-imatrix", "-m", floats, "-f", args.calibration, "-o", matrix, "--no-ppl", *sizes)
        for mix in args.mixes:
            path, flags = Path(scratch, f"{mix}.gguf"), ("--token-embedding-type", "bf16")
            run("llama-quantize", "--imatrix", matrix, *flags, floats, path, mix, args.threads)
            engine, bits = open_engine(path, Placement()), bits_per_weight(path)
            result = measure_perplexity(engine, text, baseline, WINDOW, WINDOWS)
            print(
                f"| {mix} | {bits:.2f} | {result.perplexity:.2f} | {result.kl_divergence:.4f} "
                f"| {result.top1_agreement:.1%} |",
                flush=True,
            )
            record(args.record, mix, {"bits": bits, "kl": result.kl_divergence, "is_peer": True})


if __name__ == "__main__":
    main()
