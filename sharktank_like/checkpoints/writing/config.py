"""The `config.json` to write for a model: its source's, or else one that a family states."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.families import FAMILIES, known_families
from sharktank_like.models.families.blocks import with_attention, with_blocks
from sharktank_like.models.families.family import Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import (
    PREDICTS_AHEAD,
    SHARES_KEYS,
    Translation,
    biased_in,
    pattern_of,
)
from sharktank_like.models.layers import Block, Rotary
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice

_EXTRA_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def find_config(model: Model) -> tuple[Options, Translation]:
    decoder, biased = model.decoder, biased_in(model.theta.flatten())
    writers = {name: family.writer for name, family in known_families().items() if family.writer}
    source = model.source_config.get("text_config") or model.source_config
    if writer := writers.get(str(source.get("model_type"))):
        # Kimi K2 has DeepSeek's writer, and transformers knows only that type.
        model_type = next(name for name in writers if writers[name] is writer)
        config = source | {key: 0 for key in _EXTRA_LAYERS if key in source}
        config |= {"model_type": model_type, "architectures": [writer.model_class]}
        translation = _translated(config, biased)
        if translation and translation.decoder == decoder:
            return config, translation
        notice("the source's config does not describe this dataset, so a new one is written")
    return _stated_config(decoder, biased, writers)


def _stated_config(
    decoder: Decoder, biased: set[str], writers: dict[str, Writer]
) -> tuple[Options, Translation]:
    stated = [name for name, writer in writers.items() if writer.describe]
    refusal = InputError(
        "compressed-tensors cannot hold this architecture; it is written for models that "
        f"transformers runs as one of {', '.join(stated)}, and with the config of a Hugging Face "
        f"source, as one of {', '.join(name for name in writers if name not in stated)}"
    )
    layers = [block.attention for block in decoder.blocks]
    if any(layer.latent or layer.delta_rule or layer.v_norm or layer.sinks for layer in layers):
        raise refusal  # before a family can object to some lesser option
    sizes = {
        "vocab_size": decoder.vocabulary_size,
        "hidden_size": decoder.width,
        "num_hidden_layers": len(decoder.blocks),
        "num_attention_heads": decoder.blocks[0].attention.head_count,
        "max_position_embeddings": decoder.context_length,
    }
    failure = None
    for model_type, writer in writers.items():
        try:
            options = writer.describe and writer.describe(decoder, biased)
        except InputError as error:  # a later family may have that rope scaling
            options, failure = None, error
        if options:
            config = {"model_type": model_type, **sizes, **options}
            translation = _translated(config, biased)
            if translation and _unscaled(translation.decoder) == _unscaled(decoder):
                return config | {"architectures": [writer.model_class]}, translation
    raise failure or refusal


def _translated(config: Options, biased: set[str]) -> Translation | None:
    """None if its family refuses the config, or expects other biases or tensors that we lack."""
    try:
        translation = FAMILIES[config["model_type"]](Settings(config, "the config to write"))
    except InputError:
        return None
    present = set(map(pattern_of, translation.decoder.nodes()))
    lacks_tensors = set(translation.skipped.values()) - {PREDICTS_AHEAD, SHARES_KEYS}
    fits = present.intersection(translation.biased) == biased and not lacks_tensors
    return translation if fits else None


def _unscaled(decoder: Decoder) -> Decoder:
    """`describe_rotary` has matched the scaling, which may lengthen the context."""
    first: dict[bool, Rotary] = {}  # layers with a window may have a scaling of their own

    def unscaled(_: int, block: Block) -> Block:
        attention, rotary = block.attention, block.attention.rotary
        if rotary is None or first.setdefault(bool(attention.window), rotary) != rotary:
            return block
        return with_attention(
            block, rotary=Rotary(rotary.base, width=rotary.width or attention.head_dim)
        )

    return replace(with_blocks(decoder, unscaled), context_length=1)
