"""A family translates its checkpoints' config into a `Decoder`, and their names into ours."""

from collections.abc import Callable

from sharktank_like.models.families import llama
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Translation

FAMILIES: dict[str, Callable[[Settings], Translation]] = {"llama": llama.translate}
"""By the `model_type` of `config.json`."""
