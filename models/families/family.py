"""The record of all that is known of a family."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import Place, Translation


@dataclass(frozen=True)
class Gguf:
    """GGUF's metadata says little: the rest is what llama.cpp does for the architecture."""

    architecture: str
    read: Callable[[Settings, set[str]], Decoder]
    """From the options under the architecture's name, and the names of the tensors."""
    is_paired: bool = False
    """Whether the two channels of a rotary pair lie side by side."""
    names: Callable[[Decoder], Mapping[str, Place]] | None = None
    """For the nodes that are not stored under our names. A fused `attn_qkv` needs no entry."""
    unweighted: Collection[str] = ()
    """Norms on a head that have no weights."""


@dataclass(frozen=True)
class Writer:
    model_class: str
    describe: Callable[[Decoder, set[str]], Options | None] | None = None
    """The config of a decoder with these biased nodes, but for the sizes that every config has.

    It need not check that the family fits: a config that translates otherwise is not written.
    Without it, only a dataset that has its source's config is written as this family.
    """


@dataclass(frozen=True)
class Family:
    translate: Callable[[Settings], Translation]
    gguf: Gguf | None = None
    writer: Writer | None = None
    tokenizer_class: str | None = None
    """What `AutoTokenizer` takes if the files name no class, or with `forces_tokenizer`, always."""
    forces_tokenizer: bool = False
    linear_classes: Mapping[str, str] = field(default_factory=dict)
    """Its subclasses of `Linear` in transformers, by the last part of a module's name."""

    def __call__(self, config: Settings) -> Translation:
        return self.translate(config)
