"""The rotary options of a Hugging Face config."""

import math
from dataclasses import replace

import torch

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.positions import Rotary
from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import MOST_HEAD_CHANNELS, require_at_most
from sharktank_like.support.reporting import notice

_KINDS = {kind: kind for kind in ("default", "linear", "dynamic", "llama3", "yarn")}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
_USUAL_LENGTHS = [2**power for power in range(3, 21)]


def read_rotary(
    config: Settings, dim: int, *, lenient: bool = False, rope: Settings | None = None
) -> tuple[Rotary, int]:
    """The rotary positions, and the length of the context that they reach.

    `lenient` is for a family whose code in transformers is known to act on no other option: those
    get a notice. `rope` is the `section`, for a family that has read its own options from it.
    """
    rope = rope or section(config)
    shares = rope if _SHARE in rope else config
    if lenient and kind_of(rope) == "default":  # with scaling, transformers fails on it
        shares.tolerate(partial_rotary_factor=1)
    else:
        shares.expect(partial_rotary_factor=1)
    return _read_scaled(config, rope, dim, lenient)


def read_partial_rotary(
    config: Settings, dim: int, share: float, rope: Settings | None = None
) -> tuple[Rotary, int]:
    """For a family that rotates a part of each head, by default this `share` of it."""
    rope = rope or section(config)
    width = rotated_width(config, rope, dim, share)
    rotary, length = _read_scaled(config, rope, width, lenient=True)
    return replace(rotary, width=None if width == dim else width), length


def section(config: Settings) -> Settings:
    """In either spelling: `rope_scaling`, with `rope_theta` beside it, or `rope_parameters`."""
    if config.get("rope_scaling") and config.get("rope_parameters"):
        config.ignore("rope_parameters", "rope_scaling comes first")
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def sections_by_layer_type(
    config: Settings, full_base: float, sliding_base: float
) -> tuple[Settings, Settings]:
    """For full attention and for windows. The older `rope_scaling` is only for the first."""
    both = config.section("rope_parameters")
    full, sliding = both.section("full_attention"), both.section("sliding_attention")
    both.refuse_unread()
    if not full.given:
        full = config.section("rope_scaling").with_defaults(rope_type="default")
    else:
        full = full.with_options(**config.section("rope_scaling").given)
    return full.with_defaults(rope_theta=full_base), sliding.with_defaults(rope_theta=sliding_base)


def kind_of(rope: Settings) -> object:
    return rope.get(rope.spelling("rope_type", "type"), "default")


def base_of(config: Settings, rope: Settings) -> float:
    return rope.number("rope_theta", config.number("rope_theta", 10000))


def rotated_width(config: Settings, rope: Settings, dim: int, share: float) -> int:
    shares = rope if _SHARE in rope else config
    width = int(dim * shares.number(_SHARE, share))
    if not 2 <= width <= dim or width % 2:
        shares.with_defaults(**{_SHARE: share}).refuse(
            _SHARE, f"it should come to an even number of a head's {dim} channels"
        )
    return width


def ignore_unread(rope: Settings) -> None:
    rope.tolerate(type=kind_of(rope))
    for key in rope.unread():
        rope.ignore(key)


def _read_scaled(config: Settings, rope: Settings, dim: int, lenient: bool) -> tuple[Rotary, int]:
    require_at_most(dim, MOST_HEAD_CHANNELS, "the size of a head")
    length = config.size("max_position_embeddings", 2048)
    rotary = Rotary(base_of(config, rope))
    kind = rope.choice(rope.spelling("rope_type", "type"), _KINDS, "default")
    if kind == "linear":
        rotary = Rotary(rotary.base, (rope.number("factor"),) * (dim // 2))
    elif kind == "dynamic":
        rope.get("factor")  # the notice covers it
        notice_unscaled("dynamic rope scaling", length)
    elif kind == "llama3":
        rotary = _llama3(rope, rotary, dim, _original_length(config, rope, length))
    elif kind == "yarn":
        original_length = _original_length(config, rope, length)
        factor = rope.number("factor", length / original_length)
        rotary = _yarn(rope, rotary.base, dim, original_length, factor)
        length = max(length, int(original_length * factor))
    if lenient:
        ignore_unread(rope)
    else:
        rope.refuse_unread("type", "factor", "finetuned", _ORIGINAL_LENGTH)
    return rotary, length


def describe_rotary(decoder: Decoder) -> Options:
    """The inverse of `read_rotary`, for a dataset that has only what the scaling came to.

    YaRN rounds its blend to whole channels, so the original length cannot be solved for. The usual
    lengths are tried instead, after a temperature's period, which a config gives as that length.
    """
    attention = next((b for b in decoder.blocks if b.attention.rotary), decoder.blocks[0]).attention
    rotary = attention.rotary
    dim = (rotary and rotary.width) or attention.head_dim
    if rotary is None or (rotary.divisors is None and rotary.magnitude == 1):
        return {"rope_theta": rotary.base} if rotary else {}
    wanted = (rotary.magnitude, *(rotary.divisors or (1.0,) * (dim // 2)))
    factor = round(max(wanted[1:]), 4)
    llama3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    yarn = {"rope_type": "yarn", "attention_factor": rotary.magnitude}
    scalings: list[Options] = [{"rope_type": "linear"}]
    known = [attention.temperature.period] if attention.temperature else []
    for length in (*known, *_USUAL_LENGTHS, max(1, round(decoder.context_length / max(factor, 1)))):
        scalings += [llama3 | {_ORIGINAL_LENGTH: length}, yarn | {_ORIGINAL_LENGTH: length}]
    for scaling in scalings:
        options = {"rope_theta": rotary.base, "rope_scaling": scaling | {"factor": factor}}
        found, _ = read_rotary(Settings(options, "the rope scaling"), dim)
        pairs = zip((found.magnitude, *(found.divisors or ())), wanted, strict=False)
        if all(math.isclose(ours, theirs, rel_tol=1e-5) for ours, theirs in pairs):
            return options
    raise InputError(
        "no config can be written for this model's rope scaling: it is not linear, "
        "or Llama 3's or YaRN's with their usual settings"
    )


def by_layer_type(options: Options, decoder: Decoder) -> Options:
    """Replaces what `describe_rotary` gave by the inverse of `sections_by_layer_type`."""
    sections = {}
    for kind, has_window in (("full_attention", False), ("sliding_attention", True)):
        own = [block for block in decoder.blocks if bool(block.attention.window) == has_window]
        found = describe_rotary(replace(decoder, blocks=tuple(own[:1] or decoder.blocks[:1])))
        sections[kind] = found.pop("rope_scaling", {"rope_type": "default"}) | found
    others = {key: options[key] for key in options if key not in ("rope_theta", "rope_scaling")}
    return others | {"rope_parameters": sections}


def describe_share(decoder: Decoder) -> float:
    """The inverse of `rotated_width`, which rounds down."""
    attention = decoder.blocks[0].attention
    width, dim = attention.rotary and attention.rotary.width, attention.head_dim
    share = (width or dim) / dim
    return share if int(dim * share) == (width or dim) else math.nextafter(share, 1)


def notice_unscaled(option: str, length: int) -> None:
    """For options that change nothing up to `length`, and past it would change cached keys."""
    notice(f"{option} only acts past {length} tokens, which we take as the end of the context")


def _original_length(config: Settings, rope: Settings, length: int) -> int:
    return config.size(_ORIGINAL_LENGTH, rope.size(_ORIGINAL_LENGTH, length))


def _llama3(rope: Settings, plain: Rotary, dim: int, original_length: int) -> Rotary:
    """Channels with many cycles within the original context stay; slow ones are slowed more."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    cycles = torch.tensor(plain.frequencies(dim), dtype=torch.float64) * original_length / math.tau
    kept = (cycles > low).double() if high <= low else ((cycles - low) / (high - low)).clamp(0, 1)
    return Rotary(plain.base, _divisors(kept, rope.number("factor")))


def _yarn(rope: Settings, base: float, dim: int, original_length: int, factor: float) -> Rotary:
    """As Llama 3's, but the blend is linear in the channel's number, and scores are sharpened."""
    if base <= 1:
        rope.refuse("rope_theta", "YaRN needs a base above 1")

    def channel_at(key: str, default: float) -> float:
        cycles = default if rope.get(key) == 0 else rope.number(key, default)
        return dim / 2 * math.log(original_length / (cycles * math.tau), base)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = channel_at("beta_fast", 32), channel_at("beta_slow", 1)
    if rope.flag("truncate", not rope.is_null("truncate")):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    slowed = (torch.arange(dim // 2, dtype=torch.float64) - first) / (last - first or 1e-3)
    magnitude = sharpening(1)
    strengths = [key for key in ("mscale", "mscale_all_dim") if rope.get(key)]
    if len(strengths) == 1:
        rope.ignore(strengths[0], "mscale and mscale_all_dim only act together")
    elif strengths:
        magnitude = sharpening(rope.number("mscale")) / sharpening(rope.number("mscale_all_dim"))
    divisors = _divisors(1 - slowed.clamp(0, 1), factor)
    return Rotary(base, divisors, magnitude=rope.number("attention_factor", magnitude))


def _divisors(kept: torch.Tensor, factor: float) -> tuple[float, ...]:
    """For frequencies that are a blend of the original one and that divided by `factor`."""
    return tuple((1 / (kept + (1 - kept) / factor)).float().tolist())
