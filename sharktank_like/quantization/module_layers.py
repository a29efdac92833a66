"""Finds a torch module's linear layers, and copies the module with ThetaLinears in their place."""

import copy
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sharktank_like.models.nodes import guarded
from sharktank_like.models.theta_attention import PROJECTIONS, ThetaAttention
from sharktank_like.models.theta_linear import ThetaLinear, dotted, node_theta
from sharktank_like.support.arguments import require_type
from sharktank_like.support.errors import InputError
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import Leaf, PrimitiveTensor

Leaves = dict[str, Leaf]
"""One layer's, by their short names."""

_HARMLESS_METHODS = ("__init__", "__repr__", "extra_repr", "reset_parameters", "_reset_parameters")
_OWN_TENSORS = {"weight", "bias", "in_proj_weight", "in_proj_bias", "bias_k", "bias_v"} | {
    f"{projection}_weight" for projection in PROJECTIONS
}


class LinearLayers:
    """Those of one model, which is only read. A layer with several names goes by its first."""

    def __init__(self, model: nn.Module) -> None:
        require_type(model, nn.Module, "model", "a torch.nn.Module")
        self.model = model
        self.layers: dict[str, Any] = {}
        self.first_names: dict[str, str] = {}
        """For every name of every layer."""
        self.left_alone: dict[str, str] = {}
        """The layers that cannot be replaced, each with the reason."""
        self._attentions: dict[nn.Module, ThetaAttention] = {}
        self._names: dict[nn.Module, str] = {}
        self._visit("", model)

    def float_leaves(self, name: str) -> Leaves:
        """On the layer's own memory where they can be. Reading them refuses NaN and infinity."""
        layer = self.layers[name]
        if isinstance(layer, ThetaLinear):
            weight = layer.matrix()
        else:
            weight = layer.weight.T if _is_transposed(layer) else layer.weight
        return {
            key: guarded(PrimitiveTensor(tensor, name=dotted(name, key)), dotted(name, key))
            for key, tensor in (("weight", weight), ("bias", layer.bias))
            if tensor is not None
        }

    def shape(self, name: str) -> tuple[int, int]:
        """Outputs and inputs."""
        layer = self.layers[name]
        if isinstance(layer, ThetaLinear):
            return layer.out_features, layer.in_features
        rows, columns = layer.weight.shape
        return (columns, rows) if _is_transposed(layer) else (rows, columns)

    def dtype(self, name: str) -> torch.dtype:
        layer = self.layers[name]
        return layer.dtype if isinstance(layer, ThetaLinear) else layer.weight.dtype

    def replacement(self, name: str, leaves: Leaves, scheme: str) -> ThetaLinear:
        old = self.layers[name]
        theta, transposed = node_theta(name, leaves), _is_transposed(old)
        new = ThetaLinear(theta, self.dtype(name), scheme, transposed=transposed)
        _keep_attributes(old, new)
        return new

    def copy_with(self, replacements: Mapping[str, ThetaLinear]) -> nn.Module:
        """A copy of the model for inference. The weights that are replaced are never copied."""
        # deepcopy puts what its memo holds wherever the original is referred to, the root included.
        memo: dict[int, Any] = {id(self.layers[name]): new for name, new in replacements.items()}
        for module in self.model.modules():
            for value in vars(module).values():
                if isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm leaves them
                    memo[id(value)] = value.detach().clone()
        try:
            for original, attention in self._attentions.items():
                if any(id(projection) in memo for projection in attention.children()):
                    memo[id(original)] = copy.deepcopy(attention, memo)
            result = copy.deepcopy(self.model, memo)
        except (TypeError, RuntimeError) as error:
            raise InputError(f"the model cannot be copied with copy.deepcopy: {error}") from error
        for name, module in result.named_modules():
            if isinstance(module, ThetaLinear):  # it may have been quantized in another model
                module.theta = node_theta(name, module.theta.flatten())
            _close_fused_path(module)
        return result.eval().requires_grad_(False)

    def _visit(self, name: str, module: nn.Module) -> None:
        kind = next((kind for kind in _kinds() if isinstance(module, kind)), None)
        if kind is not None and (reason := _obstacle(module, kind)):
            self.left_alone[name] = reason
            return
        if isinstance(module, nn.MultiheadAttention):
            if module not in self._attentions:
                self._attentions[module] = ThetaAttention(module)
                _keep_attributes(module, self._attentions[module])
            module = self._attentions[module]
        elif kind is not None:
            first = self.first_names[name] = self._names.setdefault(module, name)
            self.layers[first] = module
        for key, child in module._modules.items():  # named_children leaves out second names
            if child is not None:
                self._visit(dotted(name, key), child)


def materialized(leaves: Leaves) -> Leaves:
    """Computed now, and in memory of their own."""

    def own(plane: Plane) -> Plane:
        return Plane.of(plane.load().clone(memory_format=torch.contiguous_format))

    return {key: leaf.map_planes(own) for key, leaf in leaves.items()}


def _transposed_kinds() -> tuple[type, ...]:
    """transformers' Conv1D is a linear layer. A model that has one has imported it."""
    kind = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return () if kind is None else (kind,)


def _kinds() -> tuple[type, ...]:
    return (nn.Linear, nn.MultiheadAttention, ThetaLinear, *_transposed_kinds())


def _is_transposed(layer: nn.Module) -> bool:
    if isinstance(layer, ThetaLinear):
        return layer.transposed
    return isinstance(layer, _transposed_kinds())


def _obstacle(module: nn.Module, kind: type) -> str | None:
    """What a replacement would lose of this module's behaviour."""
    if parametrize.is_parametrized(module):
        return "it has parametrizations"
    if module._forward_hooks or module._forward_pre_hooks:
        return "it has hooks"
    subclasses = [cls for cls in type(module).__mro__ if cls not in kind.__mro__]
    methods = [
        name
        for cls in subclasses
        for name, value in vars(cls).items()
        if inspect.isfunction(value) or isinstance(value, property)
    ]
    if "forward" in vars(module) or "forward" in methods:
        return "it has its own forward"
    if own := [name for name in methods if name not in _HARMLESS_METHODS]:
        return f"it has its own {own[0]}"
    parts = [*module._parameters, *module._buffers, *module._modules]
    if extra := [part for part in parts if part not in {*_OWN_TENSORS, "out_proj"}]:
        return f"it also holds {extra[0]}"
    for weight in module.parameters(recurse=False):
        if type(weight) is not nn.Parameter or not weight.is_floating_point() or not weight.numel():
            return "its weights are not ordinary float tensors"
    if isinstance(module, nn.MultiheadAttention):
        return _obstacle(module.out_proj, nn.Linear)
    return None


def _keep_attributes(old: nn.Module, new: nn.Module) -> None:
    """Models hang settings on their layers, and read them back."""
    for key, value in vars(old).items():
        if key not in vars(new) and not hasattr(type(new), key):
            vars(new)[key] = value


def _close_fused_path(module: nn.Module) -> None:
    """torch's encoders would hand the decoded weights to one kernel, past every quantizer."""
    if not isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
        return
    if any(isinstance(part, ThetaLinear) for part in module.modules()):
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        else:
            module.activation_relu_or_gelu = 0  # only that path reads this
