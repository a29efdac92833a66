"""What comes with Meta's Llama weights: `params.json`, the tokenizer, and weights in parts."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from sharktank_like.checkpoints.tokenizers import byte_pairs, tokenizer_files
from sharktank_like.checkpoints.tokenizers.tokenizer_settings import put_ends
from sharktank_like.checkpoints.torch.files import read_torch_file
from sharktank_like.checkpoints.wrappers import unwrapped
from sharktank_like.models.families.settings import Settings
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import DEFINITION_FILE, Tokenizer
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

TABLE = "tok_embeddings.weight"
END_TOKENS = ("</s>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")

_PART = re.compile(r"consolidated\.\d\d\.pth")
_SPLIT_BY_COLUMNS = (".wo.weight", ".w2.weight")
_SMALL_LLAMA_WIDTHS = (2048, 3072)  # Llama 3.2, whose params.json leaves out its larger factor
_FIRST_RANK = b"IQ== 0"  # how a tiktoken file begins
_START = "<|begin_of_text|>"
_NAMED_TOKENS = {
    0: _START,
    1: "<|end_of_text|>",
    4: "<|finetune_right_pad_id|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
    10: "<|python_tag|>",
}


def read_params(params: Settings, vocabulary: int | None) -> dict[str, Any]:
    """The same as a Hugging Face config. `vocabulary` is the length of the stored table."""
    width, heads = params.size("dim"), params.size("n_heads")
    hidden = int(8 * width // 3 * params.number("ffn_dim_multiplier", 1))
    hidden += -hidden % params.size("multiple_of", 256)
    base, scaling = params.number("rope_theta", 10000), _read_scaling(params, width)
    usual_length = 131072 if scaling else 8192 if base > 10000 else 4096
    is_left_open = params.get("vocab_size") == -1
    config = {
        "model_type": "mistral" if "sliding_window" in params else "llama",
        "vocab_size": vocabulary if is_left_open else params.size("vocab_size", vocabulary),
        "hidden_size": width,
        "intermediate_size": params.size("hidden_dim", hidden),
        "num_hidden_layers": params.size("n_layers"),
        "num_attention_heads": heads,
        "num_key_value_heads": params.size("n_kv_heads", heads),
        "head_dim": params.size("head_dim", width // heads),
        "rms_norm_eps": params.number("norm_eps", 1e-5),
        "max_position_embeddings": params.size("max_seq_len", usual_length),
        "sliding_window": params.get("sliding_window"),
        "rope_theta": base,
        "rope_scaling": scaling,
    }
    params.refuse_unread("max_batch_size")
    return config


def _read_scaling(params: Settings, width: int) -> dict[str, Any] | None:
    if not params.flag("use_scaled_rope", False):
        return None
    factor = params.number("rope_scaling_factor", 32 if width in _SMALL_LLAMA_WIDTHS else 8)
    if "rope_scaling_factor" not in params:
        notice(f"params.json gives no rope_scaling_factor; taking {factor:g}, as for Llama 3")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": params.number("rope_high_freq_factor", 4),
        "original_max_position_embeddings": 8192,
    }


def read_parts(path: Path) -> dict[str, InferenceTensor]:
    """A state dict. A large model comes as `consolidated.00.pth` and so on, one for each GPU."""
    paths = [path]
    if _PART.fullmatch(path.name):
        last = max(int(p.suffixes[0][1:]) for p in path.parent.iterdir() if _PART.fullmatch(p.name))
        paths = [path.with_name(f"consolidated.{n:02}.pth") for n in range(last + 1)]
    parts = [unwrapped(read_torch_file(each), each) for each in paths]
    types = [{name: tensor.plane_types for name, tensor in part.items()} for part in parts]
    if any(each != types[0] for each in types):
        raise InputError(f"the parts of {path} differ in their tensors; are they of one model?")
    return parts[0] if len(parts) == 1 else {name: _joined(name, parts) for name in parts[0]}


def _joined(name: str, parts: Sequence[Mapping[str, InferenceTensor]]) -> InferenceTensor:
    first, norm = parts[0][name], parts[0].get("norm.weight")
    if len(first.shape) != 2:
        return first
    # Llama 2 splits the table by columns, and Llama 3 by rows.
    is_narrow = name == TABLE and norm is not None and first.shape[1:] != norm.shape
    axis = int(is_narrow or name.endswith(_SPLIT_BY_COLUMNS))
    shape = tuple(size * (len(parts) if n == axis else 1) for n, size in enumerate(first.shape))

    def load() -> torch.Tensor:
        return torch.cat([part[name].planes["data"].load() for part in parts], axis)

    return PrimitiveTensor(Plane(shape, first.dtype, load))


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """Llama 3's `tokenizer.model` is a tiktoken file, which lists no special tokens."""
    path = folder / "tokenizer.model"
    is_needed = path.is_file() and not (folder / DEFINITION_FILE).exists()
    if not is_needed or not path.read_bytes().startswith(_FIRST_RANK):
        return tokenizer_files.read_tokenizer(folder)
    try:
        backend = byte_pairs.read_ranks(path, byte_pairs.LLAMA3)
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"{path} is damaged: {error!r}") from None
    backend.add_special_tokens([_NAMED_TOKENS.get(n, f"<|reserved_{n}|>") for n in range(256)])
    put_ends(backend, {"bos_token": (_START, backend.token_to_id(_START))})
    return Tokenizer(backend.to_str(), None, {"bos_token": _START, "eos_token": _NAMED_TOKENS[1]})
