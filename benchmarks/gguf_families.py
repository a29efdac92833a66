"""Our reading of GGUF against llama.cpp's: logits for each family, and tokens for each rule."""

import json
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import tokenizers

import sharktank_like as stl
from benchmarks.write_gguf import finish
from sharktank_like.checkpoints.gguf.files import read_parts
from sharktank_like.checkpoints.tokenizers.gguf_tokenizer import read_tokenizer
from tests.helpers.common import TEXT, error, random_tokens
from tests.helpers.gguf_files import AS_PUBLISHED, write_family

CASES = {name: {} for name in AS_PUBLISHED if name != "gptj"}  # llama.cpp cannot run it
CASES["baichuan, 1, 13B"] = {"num_hidden_layers": 40}
RULES = ("default", "gpt-2", "smollm", "llama-bpe", "llama4", "qwen2", "tekken", "falcon", "bloom")
SAMPLE = TEXT + "I'M camelCase's\n\n  a/b: `x`+=1234567 (3.14)!?\r\n\tWe'll   go… 好。 $5 "


def peer_logits(path: Path, tokens: list[int]) -> np.ndarray:
    peer = llama_cpp.Llama(
        str(path), n_ctx=len(tokens), n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    peer.eval(tokens)
    return peer.scores[: len(tokens)].copy()


def write_vocabulary(path: Path, rule: str) -> None:
    """Its tokens were learned with no splitting, so they show wherever a rule cuts."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = to_bytes = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=to_bytes.alphabet(), show_progress=False
    )
    backend.train_from_iterator((SAMPLE[n : n + 4] for n in range(len(SAMPLE))), trainer)
    model = json.loads(backend.to_str())["model"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rule)
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    finish(writer)


def main() -> None:
    tokens = random_tokens(48)
    print("| Family | Error |\n|---|---|")
    for name, changes in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_family(name, Path(scratch), **changes)
            path = Path(scratch, "model.gguf")
            distance = error(stl.LLM(path).logits(tokens), peer_logits(path, tokens))
        print(f"| {name} | {distance:.1e} |", flush=True)
    print("\n| Rule | Same tokens |\n|---|---|")
    for rule in RULES:
        with tempfile.TemporaryDirectory() as scratch:
            write_vocabulary(path := Path(scratch, "vocabulary.gguf"), rule)
            ours = read_tokenizer(read_parts(path)[0]).encode(SAMPLE)
            peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
            print(f"| {rule} | {ours == peer.tokenize(SAMPLE.encode(), add_bos=False)} |")


if __name__ == "__main__":
    main()
