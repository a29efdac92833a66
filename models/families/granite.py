"""Granite: Llama with factors on the embedding, the scores, each update and the logits."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata, llama
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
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


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    config.expect(**{"rope.scaling.finetuned": True})  # here, false would turn rotary off
    decoder = gguf_metadata.read_rms_normed(config, config.size("feed_forward_length"))
    config.expect(expert_count=0, expert_used_count=0)
    config.expect(expert_shared_feed_forward_length=config.size("feed_forward_length"))
    scores = config.number("attention.scale", decoder.blocks[0].attention.score_scale)
    embedding, update = config.number("embedding_scale", 1), config.number("residual_scale", 1)
    return _with_factors(decoder, embedding, scores, update, config.number("logit_scale"))


def describe(decoder: Decoder, biased: set[str]) -> Options:
    block = decoder.blocks[0]
    factors = decoder.embedding_factor, block.attention.score_scale, block.update_factor
    values = (*factors, float(f"{1 / decoder.logit_factor:.15g}"))
    return llama.describe(decoder, biased) | dict(zip(_FACTORS, values, strict=True))


_GGUF, _WRITER = Gguf("granite", read_gguf, is_paired=True), Writer("GraniteForCausalLM", describe)
FAMILIES = {"granite": Family(translate, _GGUF, _WRITER, forces_tokenizer=True)}
