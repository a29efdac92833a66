"""Applies a family's name table: renames, transposes, unfuses and stacks, without reading yet."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from sharktank_like.checkpoints.leftovers import find_leftovers, pass_over_harmless
from sharktank_like.checkpoints.reordering import take_columns, take_rows
from sharktank_like.models.families.translation import Module, Rows, Translation, pattern_of
from sharktank_like.models.nodes import CacheNode, ExpertsNode, Node, Slot, find_problems, guarded
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.limits import MOST_TENSORS, require_at_most
from sharktank_like.support.reporting import notice
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import NVFP4Quantizer, StaticScaledQuantizer
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor, stack
from sharktank_like.types.theta import Theta

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_BARE_SUFFIXES = {"weight": "", "bias": "_bias"}


def rename(
    stored: Mapping[str, Leaf], translation: Translation, heading: str, *, lenient: bool = False
) -> Theta:
    """Refuses missing, misshapen and leftover tensors under `heading`, by their stored names.

    `lenient` passes over the leftovers that cannot matter, such as a value head, with a notice.
    """
    importer, nodes = _Importer(stored, translation), translation.decoder.nodes()
    count = sum(map(_expert_count, nodes.values()))
    require_at_most(count, MOST_TENSORS, "the number of tensors that the config describes")
    for name, node in nodes.items():
        importer.add_node(name, node)
    leaves, labels = importer.leaves, importer.labels
    if translation.tied:
        _tie(leaves)
    problems = [*find_problems(leaves, importer.slots, labels), *importer.problems]
    leftovers = find_leftovers(stored, importer.used, translation.skipped)
    if lenient and not problems:  # or else they may be the missing tensors, under other names
        leftovers = pass_over_harmless(leftovers, importer.own_prefixes())
    raise_problems(heading, [*problems, *(f"{n} is not part of this model" for n in leftovers)])
    if importer.widened:
        notice(
            f"the experts of {len(importer.widened)} stacks have input scales of their own; each "
            f"stack takes its largest (such as {importer.widened[0]})"
        )
    if decoded := list(dict.fromkeys(importer.decoded)):
        notice(
            f"{len(decoded)} quantized tensors, such as {decoded[0]}, are decoded to float32: "
            "the model uses them in a form that their codes cannot take"
        )
    return Theta({name: guarded(leaf, labels[name]) for name, leaf in leaves.items()})


class _Importer:
    def __init__(self, stored: Mapping[str, Leaf], translation: Translation) -> None:
        self.stored, self.translation = stored, translation
        self.leaves: dict[str, Leaf] = {}
        self.slots: dict[str, Slot] = {}
        self.labels: dict[str, str] = {}
        self.used: set[str] = set()
        self.problems: list[str] = []
        self.widened: list[str] = []
        self.decoded: list[str] = []
        # A model that was saved without its head lacks the outermost name, such as `transformer`.
        outermost = translation.modules_of("token_embd")[0].name.partition(".")[0] + "."
        self._dropped = "" if any(name.startswith(outermost) for name in stored) else outermost
        self._outermost = outermost

    def own_prefixes(self) -> tuple[str, ...]:
        """How the stored names begin that lie in a block of any number, or in another module."""
        modules = (m for node in self.translation.names for m in self.translation.modules_of(node))
        prefixes = {f"{module.name}.".partition("{}")[0] for module in modules}
        inner = {prefix.removeprefix(self._outermost) for prefix in prefixes}
        return (*inner, *(self._outermost + prefix for prefix in inner))

    def add_node(self, name: str, node: Node) -> None:
        translation, pattern = self.translation, pattern_of(name)
        if pattern in translation.constants:
            slot = self.slots[f"{name}.weight"] = node.slots()["weight"]
            constant = translation.constants[pattern].expand(slot.shape or ())
            self.leaves[f"{name}.weight"] = PrimitiveTensor(constant.contiguous())
            self.labels[f"{name}.weight"] = f"{name}.weight"
            return
        if isinstance(node, CacheNode):
            self._copy_cache_quantizer(name, node)
            return
        forms, count = translation.modules_of(name), _expert_count(node)
        is_stored = (f for f in forms if self._names(f, "weight", 1)[0] in self.stored)
        module = next(is_stored, None) or max(forms, key=self._lies_by_embedding)
        for key, slot in {"q_input": Slot(None), **node.slots()}.items():
            if key == "bias" and pattern not in translation.biased:
                continue
            leaf_name = f"{name}.{key}"
            required = key in ("weight", "bias") and not (leaf_name == _HEAD and translation.tied)
            theirs = self._names(module, key, count)
            if key == "q_cache":
                # Scales that were stored on the attention module arrive under Llama's names.
                usual = f"{theirs[0].rsplit('.', 2)[0]}.{name[-1]}_proj.{key}"
                theirs = [usual] if usual in self.stored else theirs
            self._add_leaf(leaf_name, replace(slot, required=required), module, theirs)
        weight, source = self.leaves.get(f"{name}.weight"), self._names(module, "weight", 1)[0]
        if isinstance(weight, PrimitiveTensor) and not isinstance(
            self.stored[source], type(weight)
        ):
            self.decoded.append(source)

    def _copy_cache_quantizer(self, name: str, node: CacheNode) -> None:
        _, index, part = name.split(".")
        owner = self.translation.decoder.blocks[int(index)].attention.shares_kv_with
        ours, theirs = f"{name}.q_cache", f"blk.{owner}.{part}.q_cache"
        if theirs in self.leaves:
            self.leaves[ours], self.labels[ours] = self.leaves[theirs], self.labels[theirs]
            self.slots[ours] = node.slots()["q_cache"]

    def _lies_by_embedding(self, module: Module) -> bool:
        """A missing tensor is named as the checkpoint would name it, where there is a choice."""
        tables = (form.name for form in self.translation.modules_of("token_embd"))
        bodies = (name.rpartition(".")[0] for name in tables if f"{name}.weight" in self.stored)
        return any(module.name.startswith(f"{body}.") for body in bodies)

    def _names(self, module: Module, key: str, count: int) -> list[str]:
        """The stored names that make up one leaf."""
        suffix = _BARE_SUFFIXES.get(key, f".{key}") if module.bare else f".{key}"
        experts = range(count if "{expert}" in module.name else 1)
        pattern = module.name.removeprefix(self._dropped)
        return [pattern.format(expert=expert) + suffix for expert in experts]

    def _add_leaf(self, name: str, slot: Slot, module: Module, theirs: list[str]) -> None:
        absent = [each for each in theirs if each not in self.stored]
        self.used.update(theirs)
        first = (absent or theirs)[0]
        self.labels[name] = name if first == name else f"{first} ({name})"
        self.slots[name] = replace(slot, required=slot.required or 0 < len(absent) < len(theirs))
        if absent:
            return
        key = name.rpartition(".")[2]
        try:
            parts = [reshaped(self.stored[each].named(each), module, key) for each in theirs]
            self.leaves[name] = (
                self._stacked(parts, name) if "{expert}" in module.name else parts[0]
            )
        except InputError as error:
            self.problems.append(str(error))
            del self.slots[name]

    def _stacked(self, parts: Sequence[Leaf], name: str) -> Leaf:
        if name.endswith((".weight", ".bias")):
            return stack([part for part in parts if isinstance(part, InferenceTensor)], name)
        if all(hold_the_same(parts[0], part) for part in parts):
            return parts[0]
        static = [
            part for part in parts if isinstance(part, StaticScaledQuantizer | NVFP4Quantizer)
        ]
        if len(static) < len(parts) or len({part.dtype for part in static}) > 1:
            raise InputError(f"the experts must share {name}, but they differ in it")
        self.widened.append(name)
        return max(static, key=lambda quantizer: float(quantizer.scale.max()))


def _expert_count(node: Node) -> int:
    return node.count if isinstance(node, ExpertsNode) else 1


def reshaped(leaf: Leaf, module: Module, key: str) -> Leaf:
    if key not in ("weight", "bias") or not isinstance(leaf, InferenceTensor):
        return leaf
    if key == "bias":
        return _picked(leaf, module.rows, -1)
    if module.transposed and isinstance(leaf, PrimitiveTensor) and len(leaf.shape) > 1:
        shape = (*leaf.shape[:-2], leaf.shape[-1], leaf.shape[-2])
        leaf = PrimitiveTensor(leaf.planes["data"].map(lambda w: w.mT, shape), name=leaf.name)
    leaf = _with_unit_rows(leaf) if module.unit_rows else leaf
    if module.offset:  # in f32, as the model adds it
        leaf = _converted(leaf, lambda weight: weight.float() + module.offset)
    leaf = _picked(leaf, module.rows, -2 if len(leaf.shape) > 1 and not module.convert else 0)
    if module.columns is not None:
        if not leaf.shape or leaf.shape[-1] < module.columns.stop:
            raise InputError(f"{leaf.name} is {leaf.describe()}, which has too few columns")
        leaf = leaf.narrow(-1, module.columns)
    leaf = _in_order(leaf, module.column_order) if module.column_order else leaf
    return _converted(leaf, module.convert) if module.convert else leaf


def _converted(
    tensor: InferenceTensor, convert: Callable[[torch.Tensor], torch.Tensor]
) -> InferenceTensor:
    dtype = tensor.dtype if isinstance(tensor, PrimitiveTensor) else torch.float32
    try:
        like = convert(torch.empty(tensor.shape, dtype=dtype, device="meta"))
    except (RuntimeError, IndexError):
        raise InputError(f"{tensor.name} is {tensor.describe()}, which does not fit") from None
    plane = Plane(
        tuple(like.shape), like.dtype, lambda: convert(tensor.dequantize(dtype)).contiguous()
    )
    return PrimitiveTensor(plane, name=tensor.name)


def _picked(tensor: InferenceTensor, rows: Rows | None, axis: int) -> InferenceTensor:
    if rows is None:
        return tensor
    if len(tensor.shape) < max(1, -axis) or tensor.shape[axis] != rows.total:
        raise InputError(f"{tensor.name} is {tensor.describe()}, but needs {rows.total} outputs")
    if (rows.picked.diff() == 1).all():
        return tensor.narrow(axis, range(int(rows.picked[0]), int(rows.picked[-1]) + 1))
    return take_rows(tensor, rows.picked, axis)


def _in_order(tensor: InferenceTensor, columns: Rows) -> InferenceTensor:
    if tensor.shape[-1:] != (columns.total,):
        raise InputError(f"{tensor.name} is {tensor.describe()}, but needs {columns.total} inputs")
    moved = take_columns(tensor, columns.picked)
    return moved or _converted(tensor, lambda weight: weight[..., columns.picked])


def _with_unit_rows(tensor: InferenceTensor) -> InferenceTensor:
    dtype = tensor.dtype if isinstance(tensor, PrimitiveTensor) else torch.float32

    def load() -> torch.Tensor:
        result = torch.empty(tensor.shape, dtype=dtype)
        for rows, slab in tensor.slabs():
            result[rows] = torch.nn.functional.normalize(slab.float(), dim=-1)
        return result

    return PrimitiveTensor(Plane(tensor.shape, dtype, load), name=tensor.name)


def _tie(leaves: dict[str, Leaf]) -> None:
    """A tied table may be stored under either name, or under both."""
    if _HEAD not in leaves:
        return
    head, embedding = leaves[_HEAD], leaves.setdefault(_EMBEDDING, leaves[_HEAD])
    if head is embedding or hold_the_same(head, embedding):
        del leaves[_HEAD]
    else:
        notice("the config ties the head to the embedding, but the stored head differs; using it")


def hold_the_same(a: Leaf, b: Leaf) -> bool:
    pairs = zip(a.planes.values(), b.planes.values(), strict=False)
    is_alike = (a.to_record(), a.plane_types) == (b.to_record(), b.plane_types)
    return is_alike and all(p.load().equal(q.load()) for p, q in pairs)
