"""Bloom: ALiBi, a norm on the embedding, and Q, K and V fused head by head."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import Place, Translation, fused_attention
from sharktank_like.models.layers import Attention, Block, FeedForward, Norm
from sharktank_like.models.positions import alibi_slopes

FUSED_ATTENTION = "transformer.h.{}.self_attention.query_key_value"
NAMES: dict[str, Place] = {
    "token_embd": "transformer.word_embeddings",
    "token_embd_norm": "transformer.word_embeddings_layernorm",
    "blk.{}.attn_norm": "transformer.h.{}.input_layernorm",
    "blk.{}.attn_output": "transformer.h.{}.self_attention.dense",
    "blk.{}.ffn_norm": "transformer.h.{}.post_attention_layernorm",
    "blk.{}.ffn_up": "transformer.h.{}.mlp.dense_h_to_4h",
    "blk.{}.ffn_down": "transformer.h.{}.mlp.dense_4h_to_h",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
}
_SLICED = ("blk.{}.attn_output", "blk.{}.ffn_down")
_SLICED_BIASES = ("*.self_attention.dense.bias", "*.dense_4h_to_h.bias")


def translate(config: Settings) -> Translation:
    config = config.with_usual_sizes(vocab_size=250880, hidden_size=64, n_layer=2, n_head=8)
    width = config.size(config.spelling("n_embed", "hidden_size"))
    heads = config.size(config.spelling("num_attention_heads", "n_head"))
    norm = Norm(config.number("layer_norm_epsilon", 1e-5), centred=True)
    attention = Attention(heads, heads, width // heads, rotary=None, slopes=alibi_slopes(heads))
    from_norm = config.flag("apply_residual_connection_post_layernorm", False)
    feed_forward = FeedForward(4 * width, "gelu_tanh", gated=False)
    block = Block(attention, feed_forward, norm, "from_norm" if from_norm else "sequential")
    length = config.size("seq_length", 2048)
    decoder = blocks.repeated(block, config, width, length, "num_hidden_layers", "n_layer")
    names = NAMES | fused_attention(FUSED_ATTENTION, attention, per_kv_head=True)
    biased, skipped = names.keys() - {"token_embd", "output"}, {}
    if config.flag("slow_but_exact", False) and config.integer("pretraining_tp", 1) > 1:
        biased -= set(_SLICED)
        reason = "with slow_but_exact, transformers leaves these biases out, and so do we"
        skipped = dict.fromkeys(_SLICED_BIASES, reason)
    tied = config.flag("tie_word_embeddings", True)
    return Translation(replace(decoder, embedding_norm=True), names, biased, tied, skipped=skipped)


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    config.expect(**{"attention.max_alibi_bias": 8})
    decoder = gguf_metadata.read_layer_normed(config, "gelu_tanh")
    return replace(blocks.with_alibi(decoder), embedding_norm=True)


def describe(decoder: Decoder, biased: set[str]) -> Options:
    return {
        "layer_norm_epsilon": decoder.norm.epsilon,
        "seq_length": decoder.context_length,
        "apply_residual_connection_post_layernorm": decoder.blocks[0].residual == "from_norm",
    }


_GGUF, _WRITER = Gguf("bloom", read_gguf), Writer("BloomForCausalLM", describe)
FAMILIES = {"bloom": Family(translate, _GGUF, _WRITER)}
