"""Reads a Hugging Face folder."""

from pathlib import Path

from sharktank_like.checkpoints.quantized import assemble
from sharktank_like.checkpoints.renaming import rename
from sharktank_like.checkpoints.safetensors_files import read_safetensors
from sharktank_like.checkpoints.tokenizer_files import read_tokenizer
from sharktank_like.checkpoints.torch_files import read_torch_folder
from sharktank_like.models.decoder import Model
from sharktank_like.models.families import FAMILIES
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Translation
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json
from sharktank_like.support.records import from_json
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.tensors import InferenceTensor


def read_config(path: Path) -> Settings:
    folder = path.parent
    if (folder / "manifest.json").exists() and any(folder.glob("model*.mlir")):
        raise InputError(f"{folder} is a bundle; this needs the checkpoint or dataset behind it")
    return Settings(read_json(path), str(path))


def translate(config: Settings) -> Translation:
    config.expect(is_causal=True)
    return config.choice("model_type", FAMILIES)(config)


def translate_config(folder: Path) -> Translation:
    return translate(read_config(folder / "config.json"))


def read_folder(folder: Path) -> Dataset:
    translation = translate_config(folder)
    stored = assemble(folder, _read_tensors(folder))
    theta = rename(stored, translation, f"the weights in {folder} do not fit its config.json")
    model = Model(translation.decoder, theta, read_tokenizer(folder), read_end_tokens(folder))
    return model.to_dataset()


def _read_tensors(folder: Path) -> dict[str, InferenceTensor]:
    if not any(folder.glob("model*.safetensors*")) and any(folder.glob("pytorch_model*.bin*")):
        return read_torch_folder(folder)
    return read_safetensors(folder)


def read_end_tokens(folder: Path) -> tuple[int, ...]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        config = Settings(read_json(path) if path.exists() else {}, str(path))
        tokens = config.get("eos_token_id", config.section("text_config").get("eos_token_id"))
        if tokens is not None:
            tokens = tokens if isinstance(tokens, list) else [tokens]
            return from_json(tuple[int, ...], tokens, f"{path}: eos_token_id")
    return ()
