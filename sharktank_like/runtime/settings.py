"""The options of a request, and what the model's publisher has set for them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sharktank_like.runtime.calls import Engine
from sharktank_like.runtime.sampling import Sampling
from sharktank_like.support.arguments import as_switch, as_texts, check_fields, take_options
from sharktank_like.support.errors import InputError
from sharktank_like.support.generation_config import SAMPLING_SETTINGS, sampling_in
from sharktank_like.support.reporting import notice

DEFAULT_NEW_TOKENS = 64
UNLIMITED = 2**62


@dataclass(frozen=True)
class GenerateOptions:
    """The keywords of `generate`, beside those of `Sampling`."""

    chat: bool = False
    parse_special: bool = False
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    model_defaults: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.max_new_tokens, float) and self.max_new_tokens == math.inf:
            object.__setattr__(self, "max_new_tokens", UNLIMITED)
        stop: object = self.stop
        stop = () if stop is None else [stop] if isinstance(stop, str) else stop
        object.__setattr__(self, "stop", as_texts(stop, "stop"))
        check_fields(self)
        if self.max_new_tokens < 0:
            raise InputError(f"max-new-tokens must be 0 or more, not {self.max_new_tokens}")


class ModelSettings:
    def __init__(self, engine: Engine) -> None:
        self._settings, self._exported_k = engine.generation_config, engine.limits.top_k
        self._unmentioned = dict(self._settings)

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The publisher's values for the options that are not given."""
        options = sampling_in(self._settings)
        if given.get("temperature", options["temperature"]) == 0:
            options = {"temperature": 0}
        if "max_new_tokens" in self._settings:
            options["max_new_tokens"] = self._settings["max_new_tokens"]
        try:
            take_options(options, GenerateOptions, Sampling)
        except InputError as error:
            raise InputError(f"in the model's own settings, {error}") from None
        return {name: value for name, value in options.items() if name not in given}

    def resolve(
        self, given: Mapping[str, Any], **fallbacks: Any
    ) -> tuple[GenerateOptions, Sampling]:
        """Applies the publisher's penalty, and names once each setting that is left aside."""
        settled = {"repetition_penalty", *given}
        if as_switch(given.get("model_defaults"), "model_defaults"):
            fallbacks |= self.defaults(given)
            settled |= {"do_sample", "max_new_tokens"}
            settled.update(SAMPLING_SETTINGS if self._settings.get("do_sample") else ())
        options, sampling = take_options({**fallbacks, **given}, GenerateOptions, Sampling)
        if sampling.repetition_penalty is None:
            penalty = self._settings.get("repetition_penalty")
            try:
                sampling = replace(sampling, repetition_penalty=penalty)
            except InputError as error:
                raise InputError(f"in the model's own settings, {error}; give another") from None
        settled.update(["do_sample"] if sampling.temperature else [])
        if unused := [name for name in list(self._unmentioned) if name not in settled]:
            listed = ", ".join(f"{name}={self._unmentioned.pop(name, '')!r:.40}" for name in unused)
            notice(f"these generation settings of the model are not applied: {listed}")
        exported_k = self._exported_k
        is_wider = sampling.temperature and (sampling.top_k or math.inf) > (exported_k or 0)
        if exported_k and (is_wider or sampling.penalizes):
            notice(
                f"this bundle returns only its top {exported_k} tokens, so sampling is among those"
            )
        return options, sampling
