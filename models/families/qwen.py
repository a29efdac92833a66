"""The first Qwen: Llama's mathematics under GPT-2's names."""

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata, rope
from sharktank_like.models.families.family import Family, Gguf
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Place, Translation, fused_attention
from sharktank_like.models.layers import Attention, Block, FeedForward, Norm, Rotary

_OPTIONALLY_BIASED: dict[str, Place] = {
    "blk.{}.attn_output": "transformer.h.{}.attn.c_proj",
    "blk.{}.ffn_gate": "transformer.h.{}.mlp.w2",
    "blk.{}.ffn_up": "transformer.h.{}.mlp.w1",
    "blk.{}.ffn_down": "transformer.h.{}.mlp.c_proj",
}
_NAMES: dict[str, Place] = {
    "token_embd": "transformer.wte",
    "blk.{}.attn_norm": "transformer.h.{}.ln_1",
    "blk.{}.ffn_norm": "transformer.h.{}.ln_2",
    **_OPTIONALLY_BIASED,
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
}
_LONG_CONTEXT_OPTIONS = ("use_dynamic_ntk", "use_logn_attn")


def translate(config: Settings) -> Translation:
    config.expect(visual=None, audio=None, use_cache_quantization=False)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim, length = config.size("kv_channels", width // heads), config.size("seq_length")
    if options := [option for option in _LONG_CONTEXT_OPTIONS if config.flag(option, True)]:
        rope.notice_unscaled(f"the scaling of {' and '.join(options)}", length)
    rotary_width = int(head_dim * config.number("rotary_pct", 1))
    rotary = Rotary(config.number("rotary_emb_base", 10000), width=rotary_width)
    scale = None if config.flag("scale_attn_weights", True) else 1.0
    attention = Attention(heads, heads, head_dim, rotary, scale=scale)
    norm = Norm(config.number("layer_norm_epsilon", 1e-6))
    hidden_width = config.size("intermediate_size") // 2  # it counts both gate and up
    block = Block(attention, FeedForward(hidden_width), norm)

    fused = fused_attention("transformer.h.{}.attn.c_attn", attention)
    biased = fused if config.flag("no_bias", True) else fused | _OPTIONALLY_BIASED
    decoder = blocks.repeated(block, config, width, length)
    return Translation(decoder, _NAMES | fused, biased, config.flag("tie_word_embeddings", False))


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    return gguf_metadata.read_rms_normed(config, config.size("feed_forward_length") // 2)


FAMILIES = {"qwen": Family(translate, Gguf("qwen", read_gguf))}
