"""Makes the checkpoints, GGUF files and bundles, or finds them from an earlier run."""

from pathlib import Path

import torch
import transformers

from benchmarks.gguf_perplexity import quantize_by_peer
from benchmarks.speed.runners import CONTEXT
from benchmarks.write_gguf import write_gguf
from sharktank_like.building.bundles import export
from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.checkpoints.hf.hub import download
from sharktank_like.export.compiler import compile_bundle
from sharktank_like.support.outputs import replacing

MODELS = ("SmolLM2-135M", "TinyLlama-1.1B")
KINDS = ("bf16", "f16", "fp8", "Q8_0", "Q4_0", "Q4_K_M")
_TINYLLAMA = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": CONTEXT,
}


def checkpoint(folder: Path, model: str) -> Path:
    if model == "SmolLM2-135M":
        return download("HuggingFaceTB/SmolLM2-135M-Instruct")
    if not (folder / model / "model.safetensors").exists():
        torch.manual_seed(0)
        random = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TINYLLAMA))
        random.half().save_pretrained(folder / model)
    return folder / model


def gguf_file(folder: Path, model: str, kind: str) -> Path:
    """llama.cpp has no fp8, so that is compared with its f16."""
    path = folder / f"{model}-{'f16' if kind == 'fp8' else kind}.gguf"
    if not path.exists():
        with replacing(path) as temporary:
            if kind in ("bf16", "f16", "fp8"):
                write_gguf(
                    checkpoint(folder, model), temporary, "BF16" if kind == "bf16" else "F16"
                )
            else:
                quantize_by_peer(gguf_file(folder, model, "f16"), temporary, kind, threads=0)
    return path


def bundle(folder: Path, model: str, kind: str) -> Path:
    path = folder / f"{model}-{kind}"
    if not (path / "model.vmfb").exists():
        scheme = QuantizeOptions("fp8" if kind == "fp8" else "none", quantize_head=kind == "fp8")
        options = ExportOptions(
            bs_decode=(1, 8) if kind == "Q8_0" and model in MODELS else (1,), max_seq_len=CONTEXT
        )
        compile_bundle(export(gguf_file(folder, model, kind), path, scheme, options))
    return path
