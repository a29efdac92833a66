"""The rotary options of a Hugging Face config."""

import math

import torch

from sharktank_like.models.families.settings import Settings
from sharktank_like.models.positions import Rotary
from sharktank_like.support.reporting import notice

_KINDS = {kind: kind for kind in ("default", "linear", "dynamic", "llama3", "yarn")}
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def read_rotary(config: Settings, dim: int, *, lenient: bool = False) -> tuple[Rotary, int]:
    """The rotary positions, and the length of the context that they reach.

    Reads both spellings: `rope_theta` with `rope_scaling`, and `rope_parameters`. `lenient` is for
    a family whose code in transformers is known to act on no other option: those get a notice.
    """
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if config.get("rope_scaling") and config.get("rope_parameters"):
        config.ignore("rope_parameters", "rope_scaling comes first")
    length = config.size("max_position_embeddings", 2048)
    rotary = Rotary(rope.number("rope_theta", config.number("rope_theta", 10000)))
    kind = rope.choice(rope.spelling("rope_type", "type"), _KINDS, "default")
    shares = rope if "partial_rotary_factor" in rope else config
    if lenient and kind == "default":  # with scaling, transformers fails on it
        shares.tolerate(partial_rotary_factor=1)
    else:
        shares.expect(partial_rotary_factor=1)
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
        rope.tolerate(type=kind)
        for key in rope.unread():
            rope.ignore(key)
    else:
        rope.refuse_unread("type", "factor", "finetuned", _ORIGINAL_LENGTH)
    return rotary, length


def notice_unscaled(option: str, length: int) -> None:
    """For options that change nothing up to `length`, and past it would change cached keys."""
    notice(f"{option} only acts past {length} tokens, which we take as the end of the context")


def _original_length(config: Settings, rope: Settings, length: int) -> int:
    return config.size(_ORIGINAL_LENGTH, rope.size(_ORIGINAL_LENGTH, length))


def _llama3(rope: Settings, plain: Rotary, dim: int, original_length: int) -> Rotary:
    """Channels that turned often within the original context stay; slow ones are slowed more."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = torch.tensor(plain.frequencies(dim), dtype=torch.float64) * original_length / math.tau
    kept = (turns > low).double() if high <= low else ((turns - low) / (high - low)).clamp(0, 1)
    return Rotary(plain.base, _divisors(kept, rope.number("factor")))


def _yarn(rope: Settings, base: float, dim: int, original_length: int, factor: float) -> Rotary:
    """As Llama 3's, but the blend is linear in the channel's number, and scores are sharpened."""
    if base <= 1:
        rope.refuse("rope_theta", "YaRN needs a base above 1")

    def channel_turning(times: float) -> float:
        return dim / 2 * math.log(original_length / (times * math.tau), base)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    def turns(key: str, default: float) -> float:
        return default if rope.get(key) == 0 else rope.number(key, default)

    first, last = channel_turning(turns("beta_fast", 32)), channel_turning(turns("beta_slow", 1))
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
