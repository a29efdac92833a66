"""Our logits against llama.cpp's, on a tiny random GGUF file of each family that both run."""

import tempfile
from pathlib import Path

import llama_cpp
import numpy as np

import sharktank_like as stl
from tests.helpers import error, random_tokens
from tests.test_gguf_families import AS_PUBLISHED, write_family

CASES = {name: {} for name in AS_PUBLISHED if name != "gptj"}  # llama.cpp cannot run it
CASES["baichuan, 1, 13B"] = {"num_hidden_layers": 40}


def peer_logits(path: Path, tokens: list[int]) -> np.ndarray:
    peer = llama_cpp.Llama(
        str(path), n_ctx=len(tokens), n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    peer.eval(tokens)
    return peer.scores[: len(tokens)].copy()


def main() -> None:
    tokens = random_tokens(48)
    print("| Family | Error |\n|---|---|")
    for name, changes in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_family(name, Path(scratch), **changes)
            path = Path(scratch, "model.gguf")
            distance = error(stl.LLM(path).logits(tokens), peer_logits(path, tokens))
        print(f"| {name} | {distance:.1e} |", flush=True)


if __name__ == "__main__":
    main()
