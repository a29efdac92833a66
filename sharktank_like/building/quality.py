"""`build`'s quality gate: how far the bundle's predictions are from its source's."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sharktank_like.building.steps import Steps
from sharktank_like.bundle.folder import STEPS, Bundle
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.own_samples import write_samples
from sharktank_like.quantization.schemes import is_quantized, with_default_scheme
from sharktank_like.runtime.calls import Engine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.eager import EagerEngine
from sharktank_like.runtime.generation import generate
from sharktank_like.runtime.llm import open_bundle
from sharktank_like.runtime.perplexity import DEFAULT_WINDOW, score_windows
from sharktank_like.runtime.perplexity_result import Perplexity, as_max_kl
from sharktank_like.runtime.request import Request
from sharktank_like.runtime.sampling import Sampling
from sharktank_like.support import records
from sharktank_like.support.arguments import as_path
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_text
from sharktank_like.support.reporting import notice
from sharktank_like.types.dataset import Dataset

_MOST_WINDOWS = 8
_OWN_TOKENS, _OWN_SEED, _EAGER_SAMPLES = 128, 2, 4
_TEXT = """\
Rivers rarely run straight for long. Water on the outside of a bend moves faster and wears the \
bank away, while slower water on the inside drops its sand, so each bend grows until a flood cuts \
across its neck. The abandoned loop becomes an oxbow lake, which fills with reeds over a few \
centuries. Maps drawn before 1900 often show county borders that follow channels long since dry.

Nobody at the station had heard of the village. The clerk looked at the letter again, turned it \
over, and called to someone in the back room. "There was a bus," he said at last, "but it stopped \
when the mill closed. You could walk, if you start now." She thanked him, bought two apples, and \
set off along the road with the rain behind her.

Question: A tank holds 240 litres and loses 15% of its water each day. How much is left after two \
days?
Answer: After one day, 240 * 0.85 = 204 litres are left. After the second day there are \
204 * 0.85 = 173.4 litres.

def merge_ranges(ranges):
    # Join the ranges that overlap, and return them in order.
    merged = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged

The committee postponed its vote on the new bridge until March, after engineers warned that the \
cost of steel had risen by a third. Shop owners on the east bank, who have waited six years for \
the crossing, said that they would ask the regional government to pay the difference.

To keep bread fresh, let it cool completely, wrap it in a clean cloth, and store it at room \
temperature. A refrigerator makes it go stale sooner, because cold hardens its starch.
"""


@dataclass(frozen=True)
class QualityOptions:
    max_kl: float | None = None
    quality_text: Path | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_kl", as_max_kl(self.max_kl))
        if self.quality_text is not None:
            object.__setattr__(self, "quality_text", as_path(self.quality_text, "quality_text"))

    @property
    def is_asked_for(self) -> bool:
        return self.max_kl is not None or self.quality_text is not None


@dataclass(frozen=True)
class QualityGate:
    source: Dataset
    tokens: list[int] | None
    """None where the model has to write its own."""
    max_kl: float | None

    @classmethod
    def of(
        cls, source: Dataset, quantization: QuantizeOptions, options: QualityOptions
    ) -> "QualityGate | None":
        """Refuses bad options before the build begins. None if there is nothing to measure."""
        quantization = with_default_scheme(quantization, source)
        if not quantization.rounds_layers and quantization.quantize_kv is None:
            if not options.is_asked_for:
                return None
            if is_quantized(source.root_theta):
                raise InputError(
                    "the source is quantized already, so there is no float model to compare with; "
                    "name one to `perplexity`, with --baseline and --max-kl"
                )
        elif is_quantized(source.root_theta):
            notice("quality is measured against the source as it is, which is quantized already")
        return cls(source, _tokens_of(Model.of(source), options.quality_text), options.max_kl)

    def measure(
        self, steps: Steps, bundle: Bundle, model: Model, placement: Placement
    ) -> Perplexity:
        """With the compiled module where that can score a text here, and else with eager torch."""

        def eager(dataset: Dataset) -> Engine:
            here, length = Placement(threads=placement.threads), manifest.max_seq_len
            return EagerEngine(dataset, here, "float32", None, length, keeps_weights=False)

        def work() -> dict[str, Any]:
            is_compiled = not placement.obstacle(manifest) and not manifest.options.skip_prefill
            ours = open_bundle(bundle, placement) if is_compiled else eager(model.to_dataset())
            writer = ours if is_compiled and not manifest.options.skip_decode else None
            windows = self._windows(min(DEFAULT_WINDOW, manifest.max_seq_len), writer)
            return records.to_json(score_windows([ours, eager(self.source)], windows))

        manifest = bundle.manifest
        inputs = steps.key_of("Validating"), self.tokens
        found = records.from_json(Perplexity, steps.run("Measuring quality", inputs, work), STEPS)
        return replace(found, max_kl=self.max_kl)

    def _windows(self, size: int, writer: Engine | None) -> list[list[int]]:
        """Writing reads all weights for each token, so a compiled module does it where it can."""
        if self.tokens is not None:
            starts = range(0, len(self.tokens), size)[:_MOST_WINDOWS]
            return [self.tokens[start : start + size] for start in starts]
        if writer is None:
            length = min(size, _OWN_TOKENS // _EAGER_SAMPLES)
            return write_samples(Model.of(self.source), _EAGER_SAMPLES, length, _OWN_SEED)
        sample = Request([0], min(size, _OWN_TOKENS) - 1, Sampling(temperature=1.0, seed=_OWN_SEED))
        list(generate(writer, [sample]))
        return [sample.tokens]


def _tokens_of(model: Model, file: Path | None) -> list[int] | None:
    tokenizer, size = model.tokenizer, model.decoder.vocabulary_size
    if file is None:
        tokens = tokenizer.encode(_TEXT) if tokenizer else []
        return [token for token in tokens if token < size] or None
    if tokenizer is None:
        raise InputError("the model has no tokenizer, so it cannot read --quality-text")
    tokens = tokenizer.encode(read_text(file), special_tokens=False)
    if len(tokens) < 2:
        raise InputError(f"{file} has {len(tokens)} tokens, and scoring needs at least 2")
    return tokens[: _MOST_WINDOWS * DEFAULT_WINDOW]
