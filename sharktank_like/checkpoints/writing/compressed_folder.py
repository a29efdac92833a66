"""Writes a quantized model as a Hugging Face folder, in the compressed-tensors format."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sharktank_like.checkpoints.hf.safetensors_files import write_safetensors
from sharktank_like.checkpoints.quantized.modules import StoredModule, leaves_of, visit
from sharktank_like.checkpoints.writing.compressing import compress, compress_cache
from sharktank_like.checkpoints.writing.config import find_config
from sharktank_like.checkpoints.writing.names import stored_modules
from sharktank_like.models.decoder import Model
from sharktank_like.models.families.settings import Options
from sharktank_like.models.families.translation import Translation
from sharktank_like.models.nodes import TableNode, notice_idle_quantizers, slots_of
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike, read_json
from sharktank_like.support.generation_config import GENERATION_FILE
from sharktank_like.support.outputs import replace_folder, scratch_beside, write_json
from sharktank_like.support.tokenizer import SETTINGS_FILE, saved_files
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.tensors import PrimitiveTensor
from sharktank_like.types.theta import Theta

_MARK = {"written_by": "sharktank-like"}
_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")
_HEADING = "compressed-tensors cannot hold this model"


def write_compressed_tensors(dataset: Dataset, folder: PathLike) -> None:
    """The folder appears whole or not at all. It replaces only an earlier output of ours."""
    destination = Path(folder).expanduser().resolve()
    check_destination(destination)
    model = _without_idle_quantizers(Model.of(dataset))
    config, translation = find_config(model)
    modules = stored_modules(model, translation)
    config |= {
        "tie_word_embeddings": "output.weight" not in model.theta,
        "dtype": dtype_name(model.theta.tensor("token_embd.weight").dtype),
        "bos_token_id": config.get("bos_token_id"),
        "eos_token_id": list(model.end_tokens) or None,
        "quantization_config": _compress_all(modules, model, translation),
        **_MARK,
    }
    planes = {name: leaf.planes["data"] for name, leaf in leaves_of(modules.values()).items()}
    with scratch_beside(destination) as staging:
        staging.mkdir()
        write_safetensors(staging, planes)
        write_json(staging / "config.json", config)
        if model.generation_config:
            settings = {**model.generation_config, "eos_token_id": config["eos_token_id"], **_MARK}
            write_json(staging / GENERATION_FILE, settings)
        if model.tokenizer is not None:
            model.tokenizer.save(staging)
            settings = read_json(staging / SETTINGS_FILE)
            # Otherwise transformers picks a class by the family, which may split text its own way.
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            write_json(staging / SETTINGS_FILE, settings)
        replace_folder(staging, destination, _our_files(destination))


def check_destination(folder: PathLike) -> None:
    """Lets a command refuse the folder before it spends time on quantizing."""
    path = Path(folder).expanduser().resolve()
    is_free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
    if not is_free and not _is_ours(path / "config.json"):
        raise InputError(
            f"{folder} is neither an empty folder nor an earlier compressed-tensors output; "
            "choose another"
        )
    if Path.cwd().is_relative_to(path):
        raise InputError(f"{folder} is replaced as a whole, so run this from outside it")


def _is_ours(config_file: Path) -> bool:
    """`transformers` keeps our mark when it saves the model again, and adds its own."""
    try:
        config = read_json(config_file)
    except InputError:
        return False
    return _MARK.items() <= config.items() and "transformers_version" not in config


def _our_files(folder: Path) -> set[str]:
    configs = {name for name in ("config.json", GENERATION_FILE) if _is_ours(folder / name)}
    weights = {path.name for path in folder.glob("model*") if _WEIGHT_FILES.fullmatch(path.name)}
    return configs | weights | saved_files(folder, "tokenizer_class")


def _without_idle_quantizers(model: Model) -> Model:
    nodes = model.decoder.nodes()
    notice_idle_quantizers(model.theta, nodes)
    slots = slots_of(nodes)
    theta = Theta({name: leaf for name, leaf in model.theta.flatten().items() if name in slots})
    return replace(model, theta=theta)


def _compress_all(
    modules: dict[str, StoredModule], model: Model, translation: Translation
) -> Options:
    """Returns the `quantization_config`."""
    lookups = (name for name, node in model.decoder.nodes().items() if isinstance(node, TableNode))
    tables = {translation.modules_of(name)[0].name for name in lookups}
    heads = [form.name for form in translation.modules_of("output")]
    targets = defaultdict[str, list[str]](list)
    skipped = [] if "output.weight" in model.theta else [*heads]

    def compress_one(module: StoredModule) -> None:
        weight = module.leaves.get("weight")
        is_matrix = isinstance(weight, PrimitiveTensor) and len(weight.shape) == 2
        if module.name in tables and not is_matrix:
            module.refuse("is a quantized embedding table")
        # transformers may rename the head as it loads it, and then looks for its new name.
        names = heads if module.name in heads else [module.name]
        if group := compress(module):
            targets[json.dumps(group)] += names
        elif is_matrix and module.name not in tables:
            skipped.extend(names)

    visit(modules.values(), compress_one, _HEADING)
    if not targets:
        raise InputError("no weight of this model is quantized; choose a --scheme")
    groups = [
        {"targets": ["Linear"] if len(targets) == 1 else names, **json.loads(group)}
        for group, names in targets.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": skipped,
        "kv_cache_scheme": _compress_cache(modules, model, translation),
    }


def _compress_cache(
    modules: dict[str, StoredModule], model: Model, translation: Translation
) -> Mapping[str, object] | None:
    quantizers = {n: leaf for n, leaf in model.theta.flatten().items() if n.endswith(".q_cache")}
    if not quantizers:
        return None
    model.cache_dtype(None, "float32")  # refuses a cache that is quantized only in part
    layers = [block.attention for block in model.decoder.blocks]
    if model.decoder.norm.centred or any(layer.latent for layer in layers):
        raise InputError(f"{_HEADING}: it has no KV scales for this family; drop --quantize-kv")
    is_per_head = any(quantizer.scale_count > 1 for quantizer in quantizers.values())
    for name, quantizer in quantizers.items():
        node = name.removesuffix(".q_cache")
        heads = layers[int(node.split(".")[1])].kv_head_count if is_per_head else None
        parent = translation.modules_of(node)[0].name.rpartition(".")[0]
        attention = modules.setdefault(parent, StoredModule(parent))
        scheme = compress_cache(attention, f"{node[-1]}_scale", quantizer, heads)
    return scheme
