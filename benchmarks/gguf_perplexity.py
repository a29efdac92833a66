"""A model quantized by llama.cpp: our bundle's perplexity against its own, on the same tokens."""

import argparse
import ctypes
import tempfile
from collections.abc import Callable
from pathlib import Path

import llama_cpp
import torch

import sharktank_like as stl
from benchmarks.write_gguf import write_gguf
from sharktank_like.bundle.folder import Bundle
from sharktank_like.checkpoints.hf.hub import download
from sharktank_like.models.decoder import Model
from sharktank_like.support.files import read_text

WINDOW, WINDOWS = 512, 8


def quantize_by_peer(source: Path, path: Path, kind: str, threads: int) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), threads
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize to {kind}")


def open_peer(path: Path, threads: int) -> Callable[[list[int]], torch.Tensor]:
    peer = llama_cpp.Llama(
        str(path), n_ctx=WINDOW, n_threads_batch=threads, logits_all=True, verbose=False
    )

    def logits(tokens: list[int]) -> torch.Tensor:
        peer.reset()
        peer.eval(tokens)
        return torch.from_numpy(peer.scores[: len(tokens)])

    return logits


def perplexity(logits: Callable[[list[int]], torch.Tensor], windows: torch.Tensor) -> float:
    losses = [torch.nn.functional.cross_entropy(logits(w.tolist())[:-1], w[1:]) for w in windows]
    return torch.stack(losses).mean().exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="the text to score, such as WikiText-2's raw test split")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_0", "Q4_K_M"])
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    print("| Type | Ours | llama.cpp | Difference | Parameters / file |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        floats, folder = Path(scratch, "f16.gguf"), Path(scratch, "bundle")
        write_gguf(download(args.model), floats)
        tokens = Model.of(stl.load(floats)).tokenizer.encode(read_text(args.text))
        windows = torch.tensor(tokens[: WINDOW * WINDOWS]).view(-1, WINDOW)
        for kind in args.types:
            path = Path(scratch, f"{kind}.gguf")
            quantize_by_peer(floats, path, kind, args.threads)
            stl.build(path, folder, max_seq_len=WINDOW, threads=args.threads)
            ours = perplexity(stl.LLM(folder, threads=args.threads).logits, windows)
            theirs = perplexity(open_peer(path, args.threads), windows)
            size = sum(file.stat().st_size for file in folder.glob("*.irpa")) / path.stat().st_size
            figures = f"{ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.2%} | {size:.3f}"
            print(f"| {kind} | {figures} |", flush=True)
            for choice in Bundle(folder).manifest.kernels:
                if choice.drawback:
                    print(f"{choice.op} is slow: {choice.drawback}")


if __name__ == "__main__":
    main()
