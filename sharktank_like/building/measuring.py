"""`perplexity` and `benchmark`: open a model and measure it. A bundle needs no torch."""

import os
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_bundle, open_engine
from sharktank_like.runtime.perplexity import measure_perplexity
from sharktank_like.runtime.perplexity_result import Perplexity, as_max_kl
from sharktank_like.runtime.speed import CallSpeed, Speed, measure_calls, measure_speed
from sharktank_like.support.arguments import (
    Lora,
    as_path,
    as_whole,
    check_fields,
    require_type,
    take_options,
)
from sharktank_like.support.errors import InputError, ValidationError
from sharktank_like.support.files import PathLike, read_text
from sharktank_like.support.flags import require_positive

if TYPE_CHECKING:
    from sharktank_like.checkpoints.sources import Source

_FILE_NAME = re.compile(r"\S+\.[a-z]{1,5}")


@dataclass(frozen=True)
class BenchmarkOptions:
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    """None means 128 and 64, or what the context has room for."""
    batch_size: int | None = None
    """None means 1. A torch module's sizes default to those of its example."""
    repeats: int = 5

    def __post_init__(self) -> None:
        check_fields(self)
        for name, value in vars(self).items():
            if value is not None:
                require_positive(name, value)


def benchmark(bundle: PathLike, **flags: Any) -> Speed | CallSpeed:
    """Tokens/s or, for a torch module, the time of a call; and this process's peak memory."""
    options, placement = take_options(flags, BenchmarkOptions, Placement)
    opened, batch_size = Bundle(bundle), options.batch_size
    if opened.manifest.interface is not None:
        if options.new_tokens is not None:
            raise InputError("--new-tokens is for our own decoders; a torch module is called once")
        return measure_calls(opened, placement, batch_size, options.prompt_tokens, options.repeats)
    engine = open_bundle(opened, placement)
    return measure_speed(
        engine, options.prompt_tokens, options.new_tokens, batch_size or 1, options.repeats
    )


def perplexity(
    model: "Source",
    text: PathLike,
    *,
    lora: Lora = None,
    baseline: "Source | None" = None,
    window: int | None = None,
    windows: int | None = None,
    max_kl: float | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> Perplexity:
    """Scores `text`, which is a file or the text itself. Either model may be a bundle.

    `lora` is merged into `model`, and not into `baseline`. A KL divergence past `max_kl` raises
    `ValidationError`.
    """
    placement, text = Placement(device, threads), _text_of(text)
    if (max_kl := as_max_kl(max_kl)) is not None and baseline is None:
        raise InputError("--max-kl needs a --baseline to measure the divergence from")
    if window is not None:
        window = as_whole(window, "window")
    if windows is not None:
        windows = as_whole(windows, "windows")
        require_positive("windows", windows)
    engine = open_engine(model, placement, lora=lora)
    other = None if baseline is None else open_engine(baseline, Placement(threads=threads))
    result = replace(measure_perplexity(engine, text, other, window, windows), max_kl=max_kl)
    if not result.passed:
        raise ValidationError("the model is too far from its baseline", result)
    return result


def _text_of(text: PathLike) -> str:
    """What looks like a file's name is one, so that a misspelt name is not scored as a text."""
    require_type(text, str | os.PathLike, "text", "a file or a string")
    if isinstance(text, str) and not _FILE_NAME.fullmatch(text) and not _is_file(text):
        return text
    return read_text(as_path(text, "text"))


def _is_file(text: str) -> bool:
    try:
        return as_path(text, "text").is_file()
    except ValueError:  # it cannot be a path
        return False
