"""Reads a Hugging Face folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sharktank_like.checkpoints.hf.adapters import notice_adapter, refuse_lora_tensors
from sharktank_like.checkpoints.hf.safetensors_files import read_safetensors
from sharktank_like.checkpoints.quantized import CONFIG_KEYS, assemble
from sharktank_like.checkpoints.renaming import rename
from sharktank_like.checkpoints.tokenizers.tokenizer_files import read_tokenizer
from sharktank_like.checkpoints.torch.files import read_torch_folder
from sharktank_like.checkpoints.wrappers import unwrapped
from sharktank_like.models.decoder import Model
from sharktank_like.models.families import FAMILIES
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import Translation
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json
from sharktank_like.support.generation_config import (
    GENERATION_FILE,
    settings_in,
    settings_in_model_config,
)
from sharktank_like.support.records import from_json
from sharktank_like.types.dataset import Dataset

# These describe one folder's files, not the model.
_FOLDER_KEYS = ("transformers_version", "transformers_weights", "written_by", "auto_map")
_STORAGE_KEYS = (*CONFIG_KEYS, "dtype", "torch_dtype")


def lasting_options(config: Mapping[str, Any]) -> Options:
    """What a dataset keeps of a config. Keys such as `_name_or_path` are transformers' own."""
    dropped = (*_FOLDER_KEYS, *_STORAGE_KEYS)
    kept = {key: config[key] for key in sorted(config) if key not in dropped and key[:1] != "_"}
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = {key: text[key] for key in text if key not in CONFIG_KEYS}
    return kept


def read_config(path: Path) -> Settings:
    folder = path.parent
    if (folder / "manifest.json").exists() and any(folder.glob("model*.mlir")):
        raise InputError(f"{folder} is a bundle; this needs the checkpoint or dataset behind it")
    return Settings(read_json(path), str(path))


def translate(config: Settings) -> Translation:
    config.expect(is_causal=True)
    try:
        family = config.choice("model_type", FAMILIES)
    except InputError as error:
        raise InputError(f"{error}. `build` takes other models too, as torch modules") from None
    return family(config)


def translate_config(folder: Path) -> Translation:
    return translate(read_config(folder / "config.json"))


def read_folder(folder: Path) -> Dataset:
    notice_adapter(folder)
    config = read_config(folder / "config.json")
    translation = translate(config)
    named, has_safetensors = named_weights(folder), any(folder.glob("model*.safetensors*"))
    if not named and not has_safetensors and any(folder.glob("pytorch_model*.bin*")):
        tensors = unwrapped(read_torch_folder(folder), folder)
    else:
        tensors = unwrapped(read_safetensors(folder, named), folder)
    refuse_lora_tensors(tensors, folder)
    heading = f"the weights in {folder} do not fit its config.json"
    theta = rename(assemble(folder, tensors), translation, heading, lenient=True)
    generation = read_generation(folder / "config.json")
    model = Model(translation.decoder, theta, read_tokenizer(folder), *generation)
    return replace(model, source_config=lasting_options(config.given)).to_dataset()


def named_weights(folder: Path) -> str | None:
    """The safetensors file or index that the config names in place of the usual one."""
    config = read_config(folder / "config.json")
    name = config.get("transformers_weights")
    if name is None:
        return None
    is_here = isinstance(name, str) and Path(name).name == name and "\0" not in name
    if not is_here or not name.endswith((".safetensors", ".safetensors.index.json")):
        config.refuse("transformers_weights", "it should name a safetensors file of this folder")
    return str(name)


def read_generation(config_path: Path) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The end tokens and the other settings, from beside a model's config or else from that."""
    path, config = config_path.with_name(GENERATION_FILE), read_json(config_path)
    own = read_json(path) if path.exists() else {}
    settings = settings_in(own) if path.exists() else settings_in_model_config(config)
    for values, origin in ((own, path), (config, config_path)):
        found = Settings(values, str(origin))
        tokens = found.get("eos_token_id", found.section("text_config").get("eos_token_id"))
        if tokens is not None:
            tokens = tokens if isinstance(tokens, list) else [tokens]
            return from_json(tuple[int, ...], tokens, f"{origin}: eos_token_id"), settings
    return (), settings
