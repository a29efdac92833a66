"""GPT-NeoX and Pythia: layer norms, a parallel residual, and rotary on part of each head."""

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata, llama, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import (
    ACTIVATIONS,
    Module,
    Translation,
    fused_attention,
)
from sharktank_like.models.layers import Attention, Block, FeedForward, Norm

_SIZES = {
    "vocab_size": 50432,
    "hidden_size": 6144,
    "intermediate_size": 24576,
    "num_hidden_layers": 44,
    "num_attention_heads": 64,
}
_LAYER = "gpt_neox.layers.{}"
_BIASED_NAMES = {
    "blk.{}.attn_norm": f"{_LAYER}.input_layernorm",
    "blk.{}.ffn_norm": f"{_LAYER}.post_attention_layernorm",
    "blk.{}.ffn_up": f"{_LAYER}.mlp.dense_h_to_4h",
    "blk.{}.ffn_down": f"{_LAYER}.mlp.dense_4h_to_h",
    "output_norm": "gpt_neox.final_layer_norm",
}


def translate(config: Settings) -> Translation:
    config = config.with_usual_sizes(**_SIZES)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    config.expect(head_dim=width // heads)  # transformers would size only its rotary by another
    # Here the older spellings have other names, and the usual ones mean nothing.
    base, share = config.number("rotary_emb_base", 10000), config.number("rotary_pct", 0.25)
    if "rotary_emb_base" in config:
        config.tolerate(rope_theta=base)
    section = rope.section(config).with_defaults(rope_theta=base, partial_rotary_factor=share)
    rotary, length = rope.read_partial_rotary(config, width // heads, share, section)
    activation = config.choice("hidden_act", ACTIVATIONS, "gelu")
    block = Block(
        Attention(heads, heads, width // heads, rotary),
        FeedForward(config.size("intermediate_size"), activation, gated=False),
        Norm(config.number("layer_norm_eps", 1e-5), centred=True),
        "parallel" if config.flag("use_parallel_residual", True) else "sequential",
    )
    attention = {
        **fused_attention(f"{_LAYER}.attention.query_key_value", block.attention, per_kv_head=True),
        "blk.{}.attn_output": f"{_LAYER}.attention.dense",
    }
    names = {
        "token_embd": "gpt_neox.embed_in",
        **attention,
        **_BIASED_NAMES,
        "output": (Module("embed_out"), Module("lm_head")),
    }
    biased = [*_BIASED_NAMES, *(attention if config.flag("attention_bias", True) else ())]
    decoder = blocks.repeated(block, config, width, length)
    return Translation(decoder, names, biased, llama.is_tied(config))


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    residual = "parallel" if config.flag("use_parallel_residual", True) else "sequential"
    decoder = gguf_metadata.read_layer_normed(config, "gelu")
    return blocks.with_every_block(decoder, residual=residual)


def describe(decoder: Decoder, biased: set[str]) -> Options:
    layer, positions = blocks.dense_layer(decoder), rope.describe_rotary(decoder)
    return {
        "rotary_emb_base": positions.pop("rope_theta", None),
        **positions,
        "rotary_pct": rope.describe_share(decoder),
        "intermediate_size": layer.hidden_width,
        "hidden_act": layer.activation.replace("gelu_tanh", "gelu_new"),
        "layer_norm_eps": decoder.norm.epsilon,
        "use_parallel_residual": decoder.blocks[0].residual == "parallel",
        "attention_bias": "blk.{}.attn_q" in biased,
    }


_GGUF, _WRITER = Gguf("gptneox", read_gguf), Writer("GPTNeoXForCausalLM", describe)
FAMILIES = {"gpt_neox": Family(translate, _GGUF, _WRITER, "GPTNeoXTokenizer")}
