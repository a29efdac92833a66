"""SmolLM3: Llama in which some layers have no rotary positions."""

from collections.abc import Sequence

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, llama
from sharktank_like.models.families.family import Family
from sharktank_like.models.families.settings import Settings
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


FAMILIES = {"smollm3": Family(translate)}
