"""Reads the `.irpa` datasets that sharktank writes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sharktank_like.checkpoints.gguf.model import read_model
from sharktank_like.checkpoints.hf.folder import lasting_options
from sharktank_like.checkpoints.renaming import rename
from sharktank_like.checkpoints.sharktank.leaves import read_leaf
from sharktank_like.models.decoder import Model
from sharktank_like.models.families import FAMILIES, gguf_architectures
from sharktank_like.models.families.settings import Settings, under
from sharktank_like.support import irpa
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.files import parse_json_object
from sharktank_like.support.reporting import notice
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import Leaf, PrimitiveTensor
from sharktank_like.types.theta import Theta

_INDEX_PREFIXES = ("__AMD_SHARK_", "__SHARK_")  # by release
_OTHER_QUANTIZERS = (".q_output", ".qdq_output", ".qdq_input")
_BLOCK_CACHE = re.compile(r"(blk\.\d+)\.kv_cache\.quantizer")


def read_sharktank(path: Path, entries: Mapping[str, irpa.Entry]) -> Dataset:
    """A language model becomes one of ours. Any other dataset keeps its names and properties."""
    prefix = next((prefix for prefix in _INDEX_PREFIXES if f"{prefix}DATASET__" in entries), None)
    if prefix is None:
        raise InputError(f"{path} is a parameter archive, but not a sharktank-like dataset")
    properties, records = (
        parse_json_object(entries[name].read().tobytes(), path) if name in entries else {}
        for name in (f"{prefix}DATASET__", f"{prefix}INFERENCE_TENSORS__")
    )
    version = properties.get(f"{prefix.lstrip('_')}DATASET_VERSION", 1)
    if version != 1:
        raise InputError(f"{path} has sharktank's format version {version}; we read version 1")
    leaves = _read_leaves(path, records, entries)
    family = f"{properties.get('general.architecture', 'llama')}."
    hparams = properties.get("hparams")
    if _architecture(family) in gguf_architectures() and f"{family}block_count" in properties:
        Settings(properties, str(path)).expect(use_qk_norm=False, attention_chunk_size=None)
        metadata, is_paired = _as_gguf(properties, family)
        return read_model(metadata, _as_our_nodes(leaves), path, is_paired)
    if isinstance(hparams, dict) and str(hparams.get("model_type")) in FAMILIES:
        translation = FAMILIES[hparams["model_type"]](Settings(hparams, str(path), "hparams."))
        theta = rename(leaves, translation, f"the weights in {path} do not fit its hparams")
        model = Model(translation.decoder, theta, source_config=lasting_options(hparams))
        return model.to_dataset()
    return Dataset(properties, Theta(leaves))


def _read_leaves(
    path: Path, records: Mapping[str, Any], entries: Mapping[str, irpa.Entry]
) -> dict[str, Leaf]:
    leaves, problems = {}, []
    for name, record in records.items():
        try:
            stored = record["raw_tensors"].items()
            planes = {key: Plane.from_entry(entries[entry]) for key, entry in stored}
            leaves[name] = read_leaf(name, record, planes)
        except InputError as error:
            problems.append(str(error))
        except (LookupError, TypeError, AttributeError, ArithmeticError, ValueError) as error:
            problems.append(f"{name} has a damaged record: {error!r}")
    raise_problems(f"{path} cannot be read", problems)
    return leaves


def _as_gguf(properties: Mapping[str, Any], prefix: str) -> tuple[dict[str, Any], bool | None]:
    """The metadata in GGUF's terms, and whether rotary channels are paired, if it says."""
    options = under(prefix, properties)
    is_paired = options.pop("rope.interleave_emb", None)
    head_dim = options.pop("attention.head_dim", options.get("rope.dimension_count"))
    if properties.get("schema") != "GGUF":  # then sharktank's own defaults hold
        options = {"rope.freq_base": 500000.0, "attention.key_length": head_dim} | options
        is_paired = bool(is_paired)
    architecture = _architecture(prefix)
    metadata = {k: v for k, v in properties.items() if not k.startswith(prefix)}
    metadata |= {f"{architecture}.{key}": value for key, value in options.items() if value != 0}
    return metadata | {"general.architecture": architecture}, is_paired


def _architecture(prefix: str) -> str:
    return prefix.removesuffix(".").replace("llama3", "llama")


def _as_our_nodes(stored: Mapping[str, Leaf]) -> dict[str, Leaf]:
    leaves: dict[str, Leaf] = {}
    unused = []
    for name, leaf in stored.items():
        node = name.rpartition(".")[0]
        has_own_cache = f"{node.rpartition('.')[0]}.kv_cache.quantizer" in stored
        if match := _BLOCK_CACHE.fullmatch(name):
            leaves |= {f"{match[1]}.attn_{letter}.q_cache": leaf for letter in "kv"}
        elif name.endswith(("attn_k.q_output", "attn_v.q_output")) and not has_own_cache:
            leaves[f"{node}.q_cache"] = leaf
        elif name.endswith(".qdq_input") and f"{node}.q_input" not in stored:
            leaves[f"{node}.q_input"] = leaf
        elif name.endswith(_OTHER_QUANTIZERS):
            unused.append(name)
        elif name.endswith("norm.weight") and isinstance(leaf, PrimitiveTensor):
            leaves[name] = PrimitiveTensor(leaf.as_torch().flatten())  # some are one row
        else:
            leaves[name] = leaf
    if unused:
        notice(
            f"{len(unused)} quantizers are not used, such as {unused[0]}: we round the inputs of "
            "linear layers and the KV cache, and keep other results in floats"
        )
    return leaves
