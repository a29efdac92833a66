"""SmolLM3: Llama in which some layers have no rotary positions."""

from collections.abc import Sequence
from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata, llama
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import Translation

_SIZES = llama.SIZES | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
}
_DEFAULTS = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6}
_NO_ROPE_INTERVAL = 4


def translate(config: Settings) -> Translation:
    config = config.with_defaults(**_DEFAULTS).with_usual_sizes(**_SIZES)
    decoder = llama.read_decoder(config, lenient=True)
    usual = blocks.all_but_every(config.size("no_rope_layer_interval", _NO_ROPE_INTERVAL), decoder)
    # 1 means with rotary.
    has_rope = config.per_block("no_rope_layers", {0: False, 1: True}, usual, may_be_longer=True)
    is_on = config.flag("use_sliding_window", False) and "sliding_window" in config
    sliding = [is_on and not each for each in has_rope]
    decoder = blocks.read_mixed_windows(decoder, config, sliding, is_on=is_on)
    biased = llama.read_biased(config, has_mlp_bias=True)
    tied = config.flag("tie_word_embeddings", True)
    return Translation(_with_rotary_in(decoder, has_rope), llama.NAMES, biased, tied)


def _with_rotary_in(decoder: Decoder, has_rope: Sequence[bool]) -> Decoder:
    return blocks.with_blocks(
        decoder, lambda i, b: b if has_rope[i] else blocks.with_attention(b, rotary=None)
    )


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    decoder = gguf_metadata.read_rms_normed(config, config.size("feed_forward_length"))
    usual = blocks.all_but_every(_NO_ROPE_INTERVAL, decoder)
    has_rope = gguf_metadata.read_flags(config, "attention.rope_pattern", usual)
    return replace(_with_rotary_in(decoder, has_rope), window_cache=True)


def describe(decoder: Decoder, biased: set[str]) -> Options:
    windows = blocks.describe_windows(decoder, per_layer=True)
    return {
        **llama.describe(decoder, biased),
        **windows,
        "use_sliding_window": windows["sliding_window"] is not None,
        "no_rope_layers": [int(block.attention.rotary is not None) for block in decoder.blocks],
        "pad_token_id": None,  # its default may lie past the vocabulary
    }


_GGUF, _WRITER = Gguf("smollm3", read_gguf, is_paired=True), Writer("SmolLM3ForCausalLM", describe)
FAMILIES = {"smollm3": Family(translate, _GGUF, _WRITER)}
