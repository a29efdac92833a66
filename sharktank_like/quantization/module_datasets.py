"""A torch module's tensors as a Dataset, and back. The module's code is not stored."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sharktank_like.models.nodes import LinearNode, find_problems, guarded
from sharktank_like.models.theta_linear import ThetaLinear, dotted
from sharktank_like.quantization.module_layers import Leaves, LinearLayers, materialized
from sharktank_like.support import records
from sharktank_like.support.arguments import as_path, require_type
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.files import PathLike
from sharktank_like.support.reporting import notice
from sharktank_like.types.dataset import NAME, SCHEME, TORCH_MODULE, Dataset
from sharktank_like.types.dtypes import dtype_name, parse_dtype
from sharktank_like.types.tensors import Leaf, PrimitiveTensor
from sharktank_like.types.theta import Theta


@dataclass(frozen=True)
class _Layer:
    scheme: str
    dtype: str


@dataclass(frozen=True)
class _Contents:
    """What the leaves alone do not tell."""

    layers: dict[str, _Layer]
    """The ThetaLinears."""
    tied: dict[str, str]
    """A tensor with several names is stored under the first. These are the others."""
    unsaved_buffers: dict[str, str]
    """The types of those that are not persistent, and that a model makes for itself."""


@dataclass(frozen=True)
class _Place:
    """Where a module keeps a parameter or a buffer."""

    name: str
    owner: nn.Module
    key: str
    tensor: Tensor

    @property
    def is_saved(self) -> bool:
        return self.key not in self.owner._non_persistent_buffers_set


def to_dataset(module: nn.Module) -> Dataset:
    """Its parameters, persistent buffers and quantized layers, by name and on their own memory."""
    require_type(module, nn.Module, "module", "a torch.nn.Module")
    leaves: dict[str, Leaf | Tensor] = {}
    contents, first_names = _Contents({}, {}, {}), dict[int, str]()
    for place in _places(module):
        if not place.is_saved:
            contents.unsaved_buffers[place.name] = dtype_name(place.tensor.dtype)
        elif nn.parameter.is_lazy(place.tensor) or place.tensor.is_meta:
            raise InputError(f"{place.name} has no values to save")
        elif first_names.setdefault(id(place.tensor), place.name) == place.name:
            leaves[place.name] = place.tensor.detach().cpu()
        else:
            contents.tied[place.name] = first_names[id(place.tensor)]
    for name, part in module.named_modules():
        if isinstance(part, ThetaLinear):
            contents.layers[name] = _Layer(part.scheme, dtype_name(part.dtype))
            leaves |= {dotted(name, key): leaf for key, leaf in part.theta.flatten().items()}
        elif type(part).get_extra_state is not nn.Module.get_extra_state:
            notice(f"the extra state of {name or 'the module'} is no tensor, and is not saved")
    schemes = Counter(layer.scheme for layer in contents.layers.values() if layer.scheme != "none")
    properties = {
        NAME: type(module).__name__,
        SCHEME: ", ".join(scheme for scheme, _ in schemes.most_common()) or "none",
        TORCH_MODULE: records.to_json(contents),
    }
    return Dataset(properties, Theta(leaves))


@torch.inference_mode(False)
@torch.no_grad()
def load_module(model: nn.Module, source: Dataset | PathLike) -> nn.Module:
    """A copy of `model` with the tensors, types and quantizers that `to_dataset` gave."""
    found = LinearLayers(model)
    dataset = source if isinstance(source, Dataset) else Dataset.load(as_path(source, "source"))
    if TORCH_MODULE not in dataset.properties:
        raise InputError("this dataset is not a torch module's; to_dataset makes those")
    contents = records.from_json(_Contents, dataset.properties[TORCH_MODULE], TORCH_MODULE)
    leaves, problems, replacements = dataset.root_theta.flatten(), list[str](), {}
    for name, layer in found.layers.items():
        if name in contents.layers:
            own, faults = _take_layer(found, name, leaves)
            problems += faults
            new = layer if faults else found.replacement(name, own, contents.layers[name].scheme)
            replacements[name] = new
        elif isinstance(layer, ThetaLinear):
            problems.append(f"{name} is quantized in the model, and not in the dataset")
    for name in (name for name in contents.layers if name not in found.layers):
        reason = found.left_alone.get(name, "the model has no linear layer of its own by that name")
        problems.append(f"{name} cannot be quantized as it was saved, since {reason}")
    heading = f"the dataset does not fit this {type(model).__name__}"
    raise_problems(heading, problems)

    for name, new in replacements.items():
        new.dtype = parse_dtype(contents.layers[name].dtype)
    result = found.copy_with(replacements)
    places = list(_places(result))
    raise_problems(heading, _misfits(places, leaves, contents.tied))
    _fill(places, leaves, contents)
    return result


def _places(module: nn.Module) -> Iterator[_Place]:
    for name, owner in module.named_modules(remove_duplicate=False):
        for key, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                yield _Place(dotted(name, key), owner, key, tensor)


def _take_layer(found: LinearLayers, name: str, leaves: Leaves) -> tuple[Leaves, list[str]]:
    """Moves a layer's leaves out of `leaves`. Returns them, and what is wrong with them."""
    slots = LinearNode(*found.shape(name)).slots()
    labels = {key: dotted(name, key) for key in slots}
    own = {key: guarded(leaves.pop(full), full) for key, full in labels.items() if full in leaves}
    problems = list(find_problems(own, slots, labels))
    if ("bias" in own) != (found.layers[name].bias is not None):
        fault = "is not part of this model" if "bias" in own else "is missing"
        problems.append(f"{labels['bias']} {fault}")
    return materialized(own), problems


def _misfits(places: list[_Place], leaves: Leaves, tied: Mapping[str, str]) -> Iterator[str]:
    sources: dict[tuple[nn.Module, str], str] = {}
    for place in places:
        source = tied.get(place.name, place.name)
        leaf = leaves.get(source)
        if not place.is_saved:
            if place.tensor.is_meta:
                yield f"{place.name} is not saved, so the model must hold it, and not on 'meta'"
        elif leaf is None:
            yield f"{place.name} is missing"
        elif not isinstance(leaf, PrimitiveTensor):
            yield f"{place.name} should be a plain tensor, not {leaf.describe()}"
        elif nn.parameter.is_lazy(place.tensor):
            yield f"{place.name} has no shape yet; run the model once first"
        elif leaf.shape != tuple(place.tensor.shape):
            yield f"{place.name} has the shape {list(leaf.shape)}, not {list(place.tensor.shape)}"
        elif sources.setdefault((place.owner, place.key), source) != source:
            yield f"{place.name} is shared in the model, and not in the dataset"
    wanted = {place.name for place in places if place.is_saved}
    for name in (name for name in (*leaves, *tied) if name not in wanted):
        yield f"{name} is not part of this model"


def _fill(places: list[_Place], leaves: Leaves, contents: _Contents) -> None:
    loaded: dict[str, Tensor] = {}
    for place in places:
        source = contents.tied.get(place.name, place.name)
        if not place.is_saved:
            dtype = contents.unsaved_buffers.get(place.name, dtype_name(place.tensor.dtype))
            loaded[source] = place.tensor.to("cpu", parse_dtype(dtype))
        elif source not in loaded:
            data = leaves[source].planes["data"].load()
            if data.isnan().any() and isinstance(place.tensor, nn.Parameter):
                raise InputError(f"{source} holds NaN; the weights are damaged")
            # With the model's strides, by which torch chooses its kernels.
            data = torch.empty_like(place.tensor, dtype=data.dtype, device="cpu").copy_(data)
            is_parameter = isinstance(place.tensor, nn.Parameter)
            loaded[source] = nn.Parameter(data, requires_grad=False) if is_parameter else data
        setattr(place.owner, place.key, loaded[source])
