"""Finds the language model in a checkpoint that also sees or hears."""

from collections.abc import Callable
from dataclasses import replace

from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Module, Translation, forms_of

_OTHER_PARTS = (
    "vision_tower",
    "audio_tower",
    "visual",
    "multi_modal_projector",
    "mm_projector",
    "embed_vision",
    "embed_audio",
)
_SKIPPED = {
    f"{outer}{part}.*": "only the language model is read"
    for part in _OTHER_PARTS
    for outer in ("", "model.")
}


def language_model(
    config: Settings,
    translate: Callable[[Settings], Translation],
    *,
    tied: bool,
    also: tuple[Callable[[str], str], ...] = (),
) -> Translation:
    """`translate` reads the `text_config`. The head is `tied` if neither config says.

    `also` gives further places of a module, from its name in the language model.
    """
    text_config = config.section("text_config")
    text_config.expect(is_causal=True)
    tied = config.flag("tie_word_embeddings", text_config.flag("tie_word_embeddings", tied))
    text = translate(text_config)
    return replace(_moved(text, (_inside, _outside, *also), _SKIPPED), tied=tied)


def text_model(config: Settings, translate: Callable[[Settings], Translation]) -> Translation:
    """transformers saves a language model under the names of the checkpoint that it came from."""
    return _moved(translate(config), (str, _inside), {})


def _inside(name: str) -> str:
    return "model.language_model" + name[len("model") :] if name.startswith("model.") else name


def _outside(name: str) -> str:
    """As checkpoints were published before transformers 4.52, and some still are."""
    return "language_model." + name


def _moved(
    text: Translation, moves: tuple[Callable[[str], str], ...], skipped: dict[str, str]
) -> Translation:
    def moved(forms: tuple[Module, ...]) -> tuple[Module, ...]:
        return tuple(replace(form, name=move(form.name)) for move in moves for form in forms)

    names = {node: moved(forms_of(place)) for node, place in text.names.items()}
    own = {move(pattern): why for move in moves for pattern, why in text.skipped.items()}
    return replace(text, names=names, skipped=skipped | own)
