"""GPTQ and AWQ: unsigned codes in int32 words, with a scale and a zero point per group."""

import re
from dataclasses import dataclass, replace

import torch

from sharktank_like.checkpoints.quantized.modules import FLOATS, Reader, StoredModule
from sharktank_like.checkpoints.quantized.scales import block_counts
from sharktank_like.checkpoints.quantized.words import unpack_words, word_count, words_to_bytes
from sharktank_like.models.families.settings import Settings
from sharktank_like.types.layouts import WHOLE, GroupedLayout
from sharktank_like.types.packing import pack_bits, packed_size
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane, Shape
from sharktank_like.types.tensors import Leaf, PrimitiveTensor

_WORDS = [torch.int32]
_STORED_ZERO_IS_LESS_BY = {"gptq": 1, "gptq_v2": 0}
_ACTIVATION_SCALES = (".act.scales", ".gelu_impl.scales")
_UNGATED_DOWN_PROJECTIONS = ("dense_4h_to_h", "fc_out")
_LOST_ZEROS = (
    "GPTQ's first format cannot store a zero point of 0, and some packers damage its neighbours "
    "when they try; check this model's perplexity"
)


@dataclass(frozen=True)
class _Scheme:
    bits: int
    group: int
    is_reordered: bool


def gptq(config: Settings) -> Reader:
    config.expect(is_marlin_format=False, pack_dtype="int32")
    label = "checkpoint_format" if "checkpoint_format" in config else "format"
    less_by = config.choice(label, _STORED_ZERO_IS_LESS_BY, "gptq", any_case=True)
    general, special = _read_scheme(config), _read_special_schemes(config)
    varies = bool(config.get("dynamic"))

    def read(module: StoredModule) -> None:
        if "qweight" not in module:
            return
        words = module.take("qweight", _WORDS, (None, None))
        scheme = next((own for pattern, own in special if pattern.match(module.name)), general)
        # Either form decodes alike, but the fingerprints in bundles depend on which it is.
        is_whole = varies and scheme.group >= words.shape[0] * 32 // scheme.bits
        layout = GroupedLayout(scheme.bits, WHOLE if is_whole else scheme.group)
        shape = (words.shape[1], words.shape[0] * 32 // layout.bits)
        scale, zero = _take_groups(module, shape, layout)
        size = (shape[0], packed_size(shape[1], layout.bits))
        codes = words.map(lambda w: words_to_bytes(w.T, layout.bits, shape[1]), size, torch.uint8)
        planes = {"codes": codes, "scale": scale, **_true_zeros(module, zero, layout.bits, less_by)}
        if "g_idx" in module or (scheme.is_reordered and layout.group != WHOLE):
            # Experts must be stored alike, even one whose order happens to be plain.
            is_kept = (general.is_reordered or scheme.is_reordered) and ".experts." in module.name
            planes |= take_index(module, "g_idx", shape[1], layout.group, is_kept)
        module.leaves["weight"] = grouped_weight(shape, layout, planes)

    return read


def awq(config: Settings) -> Reader:
    config = config.with_defaults(bits=4, group_size=128)
    label = "version" if "version" in config else "format"
    if str(config.get(label, "gemm")).lower() != "gemm":
        config.refuse(label, "only 'gemm' is")
    if config.get("backend") == "llm-awq":
        config.refuse("backend", "it packs its weights in another order than AutoAWQ")
    bits = _read_bits(config, "w_bit" if "w_bit" in config else "bits", (4, 8))
    group = _read_group(config, "q_group_size" if "q_group_size" in config else "group_size")

    def in_order(rows: torch.Tensor) -> torch.Tensor:
        """A word holds its even outputs first, then its odd ones."""
        return rows.unflatten(0, (-1, 2, 16 // bits)).transpose(1, 2).flatten(0, 2)

    def repack(words: torch.Tensor) -> torch.Tensor:
        codes = in_order(unpack_words(words, bits, words.shape[1] * 32 // bits).T)
        return codes if bits == 8 else pack_bits(codes, bits)

    def read(module: StoredModule) -> None:
        if "qweight" not in module:
            return
        words, layout = module.take("qweight", _WORDS, (None, None)), GroupedLayout(bits, group)
        outputs, inputs = shape = (words.shape[1] * 32 // bits, words.shape[0])
        scale, zero = _take_groups(module, shape, layout)
        size = (outputs, inputs if bits == 8 else packed_size(inputs, bits))
        codes = words.map(repack, size, torch.uint8)
        planes = {"codes": codes, "scale": scale, "zero": zero.map(in_order)}
        module.leaves["weight"] = grouped_weight(shape, layout, planes)

    return read


def move_activation_scales(leaves: dict[str, Leaf]) -> None:
    """With no gate to fold them into, AWQ keeps scales that divide the activation's results."""
    for name in [name for name in leaves if name.endswith(_ACTIVATION_SCALES)]:
        layer, scales = name.rsplit(".", 2)[0], leaves[name]
        for reader in (f"{layer}.{down}" for down in _UNGATED_DOWN_PROJECTIONS):
            if f"{reader}.weight" in leaves and isinstance(scales, PrimitiveTensor):
                factors = scales.planes["data"].map(lambda s: 1 / s.float(), dtype=torch.float32)
                leaves[f"{reader}.premul_input"] = PrimitiveTensor(factors)
                del leaves[name]


def grouped_weight(
    shape: Shape, layout: GroupedLayout, planes: dict[str, Plane]
) -> PlanarQuantizedTensor:
    """With no plane of zero points, the codes are symmetric about the middle one."""
    has_zero, has_index = "zero" in planes, "group_index" in planes
    center = 0 if has_zero else 2 ** (layout.bits - 1)
    layout = replace(layout, center=center, has_zero=has_zero, has_index=has_index)
    return PlanarQuantizedTensor(shape, layout, planes)


def take_index(
    module: StoredModule, key: str, inputs: int, group: int, is_kept: bool = False
) -> dict[str, Plane]:
    """The plane that gives each column's group, unless the columns are in order anyway."""
    index = module.take(key, (torch.int32, torch.int64), (inputs,)).load().int()
    in_order = torch.arange(inputs, dtype=torch.int32) // (group or inputs)
    if index.min() < 0 or index.max() > in_order[-1]:
        module.refuse(f"has a {key} that points outside its {int(in_order[-1]) + 1} groups")
    return {} if index.equal(in_order) and not is_kept else {"group_index": Plane.of(index[None])}


def _read_bits(config: Settings, key: str, supported: tuple[int, ...]) -> int:
    if config.size(key) not in supported:
        config.refuse(key, f"supported are {', '.join(map(str, supported))}")
    return config.size(key)


def _read_group(config: Settings, key: str) -> int:
    return WHOLE if config.get(key) == -1 else config.size(key)


def _read_scheme(config: Settings) -> _Scheme:
    is_reordered = config.flag("desc_act", False) and not config.flag("static_groups", False)
    group = _read_group(config.with_defaults(group_size=128), "group_size")
    return _Scheme(_read_bits(config, "bits", (2, 3, 4, 8)), group, is_reordered)


def _read_special_schemes(config: Settings) -> list[tuple[re.Pattern[str], _Scheme]]:
    """The patterns of `dynamic`, of which a module takes the first that matches."""
    keys = ("bits", "group_size", "desc_act", "static_groups")
    inherited = {key: config.get(key) for key in keys if key in config}
    patterns, schemes = config.section("dynamic"), []
    for pattern in config.get("dynamic", {}):
        if pattern.startswith("-:"):  # these modules stay in floats
            continue
        scheme = _read_scheme(patterns.section(pattern).with_defaults(**inherited))
        try:
            schemes.append((re.compile(pattern.removeprefix("+:")), scheme))
        except re.error as error:
            patterns.refuse(pattern, f"its name is not a valid pattern ({error})")
    return schemes


def _take_groups(module: StoredModule, shape: Shape, layout: GroupedLayout) -> tuple[Plane, Plane]:
    """The scales and the stored zero points, as [outputs, groups]."""
    outputs, groups = counts = block_counts(shape, (1, layout.group))
    scale = module.take("scales", FLOATS, (groups, outputs))
    zero = module.take("qzeros", _WORDS, (groups, word_count(outputs, layout.bits)))
    return (
        scale.map(lambda data: data.T, counts),
        zero.map(lambda words: unpack_words(words, layout.bits, outputs).T, counts, torch.uint8),
    )


def _true_zeros(module: StoredModule, stored: Plane, bits: int, less_by: int) -> dict[str, Plane]:
    """Their plane, unless the weight is symmetric."""
    middle, largest = 2 ** (bits - 1), 2**bits - 1
    least, most = map(int, torch.aminmax(stored.load()))
    if least == most == middle - less_by:
        return {}
    if least == most == middle - (1 - less_by):
        label, other = ("gptq", "gptq_v2") if less_by else ("gptq_v2", "gptq")
        module.refuse(
            f"has zeros that are all {most}, as a symmetric model has in the format {other!r}, "
            f"but is labelled {label!r}; set checkpoint_format to {other!r} if that is so"
        )
    if less_by and most == largest:
        module.notices.append(_LOST_ZEROS)
    return {"zero": stored.map(lambda data: (data + less_by) & largest)}
