"""A torch linear layer whose weights are in a Theta, and whose mathematics is our ops."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from sharktank_like import ops
from sharktank_like.support.errors import InputError
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import Leaf, PrimitiveTensor
from sharktank_like.types.theta import Theta

_FORMAT = "format"


def dotted(*parts: str) -> str:
    """Joins names. That of a model's root is empty."""
    return ".".join(part for part in parts if part)


def node_theta(name: str, leaves: Mapping[str, Leaf]) -> Theta:
    """One node, whose leaves carry their full names."""
    root = Theta({dotted(name, key): leaf for key, leaf in leaves.items()})
    return root(name) if name else root


class ThetaLinear(nn.Module):
    """`theta` holds `weight`, and optionally `bias`, `premul_input` and `q_input`.

    `dtype` is that of the layer that it replaces, and `scheme` names what rounded it. With
    `transposed`, that layer showed its weight as [inputs, outputs]; the Theta's never is.
    """

    def __init__(
        self,
        theta: Theta,
        dtype: torch.dtype = torch.float32,
        scheme: str = "none",
        *,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.theta, self.dtype, self.scheme, self.transposed = theta, dtype, scheme, transposed
        self.out_features, self.in_features = theta.tensor("weight").shape

    def forward(self, input: Tensor) -> Tensor:  # named as in nn.Linear, for calls by keyword
        theta = self.theta
        factors = theta.optional_tensor("premul_input")
        x = input if factors is None else ops.scale_channels(input, factors)
        bias, quantizer = theta.optional_tensor("bias"), theta.optional_tensor("q_input")
        return ops.linear(x, theta.tensor("weight"), bias, quantizer)

    def matrix(self) -> Tensor:
        """The decoded [outputs, inputs] that the layer's own input is multiplied by."""
        weight = self.theta.tensor("weight").decode_rows(slice(None))
        factors = self.theta.optional_tensor("premul_input")
        return (weight if factors is None else weight * factors.dequantize()).to(self.dtype)

    @property
    def weight(self) -> Tensor:
        """Decoded on every read: keeping it would undo what quantizing saves."""
        return self.matrix().T if self.transposed else self.matrix()

    @property
    def bias(self) -> Tensor | None:
        bias = self.theta.optional_tensor("bias")
        return None if bias is None else bias.dequantize(self.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, {self.scheme}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `half` and the like call. Codes, scales and factors keep their types."""
        probe = fn(torch.empty(0, dtype=self.dtype))
        if not probe.is_cpu or not probe.is_floating_point():
            raise InputError(
                f"a quantized module runs in floats on the CPU, not as {probe.dtype} on "
                f"{probe.device}; build it to run it elsewhere"
            )

        def converted(leaf: Leaf) -> Leaf | Tensor:
            if isinstance(leaf, PrimitiveTensor) and not leaf.name.endswith("premul_input"):
                return leaf.as_torch().to(probe.dtype)
            return leaf

        self.theta, self.dtype = self.theta.transform(converted), probe.dtype
        return self

    def _state(self) -> dict[str, Tensor]:
        """The planes, and as text what they mean: a dynamic quantizer has no plane to show it."""
        leaves = self.theta.flatten()
        state = {
            _state_key(name, key): plane.load()
            for name, leaf in leaves.items()
            for key, plane in leaf.planes.items()
        }
        text = json.dumps({name: leaf.to_record() for name, leaf in leaves.items()}, sort_keys=True)
        return state | {_FORMAT: torch.tensor(list(text.encode()), dtype=torch.uint8)}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in self._state().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = self._state()
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if not given:
            missing_keys.extend(prefix + key for key in own)
            return
        shapes = [{key: value.shape for key, value in state.items()} for state in (own, given)]
        if shapes[0] != shapes[1] or not own[_FORMAT].equal(given[_FORMAT]):
            error_msgs.append(
                f"{prefix}weight is not stored as in this module ({self.extra_repr()}); "
                "to_dataset and load_module carry a scheme along with its weights"
            )
            return

        def loaded(leaf: Leaf) -> Leaf:
            name = leaf.name.rpartition(".")[2]
            values = {
                plane: given[_state_key(name, key)].to("cpu", plane.dtype, copy=True)
                for key, plane in leaf.planes.items()
            }
            return leaf.map_planes(lambda plane: Plane.of(values[plane]))

        # New planes, since copies of this module share the old ones.
        self.theta = self.theta.transform(loaded)


def _state_key(leaf: str, plane: str) -> str:
    return leaf if plane == "data" else f"{leaf}.{plane}"
