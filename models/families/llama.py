"""Llama 1 to 3, and the models that share their architecture, such as SmolLM and TinyLlama."""

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import ACTIVATIONS, Translation
from sharktank_like.models.layers import Attention, Block, FeedForward, MoE, Norm, Rotary

ATTENTION_NAMES = {
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
}
FEED_FORWARD_NAMES = {
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
}
NAMES = {
    "token_embd": "model.embed_tokens",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    **ATTENTION_NAMES,
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    **FEED_FORWARD_NAMES,
    "output_norm": "model.norm",
    "output": "lm_head",
}
QK_NORM_NAMES = {
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
}
QKV = ("blk.{}.attn_q", "blk.{}.attn_k", "blk.{}.attn_v")
SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_NO_WINDOW = "Llama has no window in transformers, though its cache there may drop the older keys"


def translate(config: Settings) -> Translation:
    config = config.with_usual_sizes(**SIZES)
    if "sliding_window" in config:
        config.ignore("sliding_window", _NO_WINDOW)
    kinds = config.get("layer_types", [])
    if not isinstance(kinds, list) or any(str(kind) not in blocks.FULL_ATTENTION for kind in kinds):
        config.ignore("layer_types", _NO_WINDOW)
    biased = read_biased(config, has_mlp_bias=True)
    return Translation(read_decoder(config, lenient=True), NAMES, biased, is_tied(config))


def read_decoder(config: Settings, *, lenient: bool = False) -> Decoder:
    """The options that Llama shares with the families that grew out of it.

    `lenient` is as in `read_rotary`.
    """
    if lenient:
        config.tolerate(rope_interleaved=False)
    else:
        config.expect(rope_interleaved=False)
    rotary, length = rope.read_rotary(config, read_head_dim(config), lenient=lenient)
    return read_decoder_with(config, rotary, length)


def read_decoder_with(
    config: Settings, rotary: Rotary, length: int, layer: FeedForward | MoE | None = None
) -> Decoder:
    """For a family that reads its own positions, and perhaps its own feed-forward layer."""
    heads, norm = config.size("num_attention_heads"), read_norm(config)
    sizes = heads, config.size("num_key_value_heads", heads), read_head_dim(config)
    block = Block(Attention(*sizes, rotary), layer or read_feed_forward(config), norm)
    return blocks.repeated(block, config, config.size("hidden_size"), length)


def read_norm(config: Settings) -> Norm:
    return Norm(config.number("rms_norm_eps", 1e-6))


def read_head_dim(config: Settings) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def read_biased(config: Settings, *, has_mlp_bias: bool = False) -> list[str]:
    return [
        *(ATTENTION_NAMES if config.flag("attention_bias", False) else ()),
        *(FEED_FORWARD_NAMES if has_mlp_bias and config.flag("mlp_bias", False) else ()),
    ]


def read_feed_forward(config: Settings, width_key: str = "intermediate_size") -> FeedForward:
    return FeedForward(config.size(width_key), config.choice("hidden_act", ACTIVATIONS, "silu"))


def is_tied(config: Settings) -> bool:
    return config.flag("tie_word_embeddings", False)


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    """Also Mistral and Mixtral, and the families that differ only in their biases."""
    hidden_width = config.size("feed_forward_length")
    decoder = gguf_metadata.read_rms_normed(config, hidden_width)
    if config.get("attention.sliding_window"):
        window = config.size("attention.sliding_window")
        decoder = blocks.with_every_attention(decoder, window=window)
    if not config.get("expert_count"):
        config.expect(expert_used_count=0)
        return decoder
    expert = FeedForward(config.size("expert_feed_forward_length", hidden_width))
    moe = MoE(expert, config.size("expert_count"), config.size("expert_used_count"))
    return blocks.with_every_block(decoder, feed_forward=moe)


def describe(decoder: Decoder, biased: set[str]) -> Options:
    biases = {"attention_bias": "blk.{}.attn_q" in biased, "mlp_bias": "blk.{}.ffn_up" in biased}
    return describe_decoder(decoder) | biases


def describe_decoder(decoder: Decoder) -> Options:
    """The inverse of `read_decoder`."""
    attention, dense = decoder.blocks[0].attention, blocks.dense_layer(decoder)
    return rope.describe_rotary(decoder) | {
        "num_key_value_heads": attention.kv_head_count,
        "head_dim": attention.head_dim,
        "intermediate_size": dense.hidden_width,
        "hidden_act": dense.activation.replace("gelu_tanh", "gelu_pytorch_tanh"),
        "rms_norm_eps": decoder.norm.epsilon,
    }


_GGUF = Gguf("llama", read_gguf, is_paired=True)
FAMILIES = {"llama": Family(translate, _GGUF, Writer("LlamaForCausalLM", describe))}
