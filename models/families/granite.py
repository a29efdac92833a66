"""Granite: Llama with factors on the embedding, the scores, each update and the logits."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, llama
from sharktank_like.models.families.family import Family
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Translation

_FACTORS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def translate(config: Settings) -> Translation:
    config = config.with_usual_sizes(**llama.SIZES)
    decoder = llama.read_decoder(config, lenient=True)
    decoder = _with_factors(decoder, *(config.number(key, 1) for key in _FACTORS))
    biased = llama.read_biased(config, has_mlp_bias=True)
    return Translation(decoder, llama.NAMES, biased, llama.is_tied(config))


def _with_factors(
    decoder: Decoder, embedding: float, scores: float, update: float, logit_divisor: float
) -> Decoder:
    decoder = blocks.with_every_attention(decoder, scale=scores)
    decoder = blocks.with_every_block(decoder, update_factor=update)
    return replace(decoder, embedding_factor=embedding, logit_factor=1 / logit_divisor)


FAMILIES = {"granite": Family(translate)}
