"""GPT-2: learned positions, layer norm, and weights that are stored transposed."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata
from sharktank_like.models.families.family import Family, Gguf
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import (
    ACTIVATIONS,
    Module,
    Translation,
    fused_attention,
)
from sharktank_like.models.layers import Attention, Block, FeedForward, Norm

_NAMES: dict[str, str | Module] = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "blk.{}.attn_norm": "transformer.h.{}.ln_1",
    "blk.{}.attn_output": Module("transformer.h.{}.attn.c_proj", transposed=True),
    "blk.{}.ffn_norm": "transformer.h.{}.ln_2",
    "blk.{}.ffn_up": Module("transformer.h.{}.mlp.c_fc", transposed=True),
    "blk.{}.ffn_down": Module("transformer.h.{}.mlp.c_proj", transposed=True),
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
}
_CROSS_ATTENTION = ("*.crossattention.*", "*.ln_cross_attn.*")
_NO_ENCODER = "cross-attention only runs on the output of an encoder"


def translate(config: Settings) -> Translation:
    config = config.with_usual_sizes(vocab_size=50257, n_embd=768, n_layer=12, n_head=12)
    skipped = {}
    if config.flag("add_cross_attention", False):
        config.ignore("add_cross_attention", _NO_ENCODER)
        skipped = dict.fromkeys(_CROSS_ATTENTION, _NO_ENCODER)
    decoder = replace(read_decoder(config, 1024), learned_positions=True)
    attention = decoder.blocks[0].attention
    scale = attention.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    scales = [scale / (index + 1 if by_depth else 1) for index in range(len(decoder.blocks))]
    decoder = blocks.with_blocks(decoder, lambda i, b: blocks.with_attention(b, scale=scales[i]))
    names = _NAMES | fused_attention("transformer.h.{}.attn.c_attn", attention, transposed=True)
    biased = names.keys() - {"token_embd", "position_embd", "output"}
    tied = config.flag("tie_word_embeddings", True)
    return Translation(decoder, names, biased, tied, skipped=skipped)


def read_decoder(config: Settings, usual_length: int) -> Decoder:
    """The options that GPT-2 shares with GPT-J. The result has no positions yet."""
    width = config.size(config.spelling("hidden_size", "n_embd"))
    heads = config.size(config.spelling("num_attention_heads", "n_head"))
    length = config.size(config.spelling("max_position_embeddings", "n_positions"), usual_length)
    activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
    norm = Norm(config.number("layer_norm_epsilon", 1e-5), centred=True)
    feed_forward = FeedForward(config.size("n_inner", 4 * width), activation, gated=False)
    block = Block(Attention(heads, heads, width // heads, rotary=None), feed_forward, norm)
    return blocks.repeated(block, config, width, length, "num_hidden_layers", "n_layer")


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    decoder = gguf_metadata.read_layer_normed(config, "gelu_tanh")
    return replace(blocks.with_every_attention(decoder, rotary=None), learned_positions=True)


FAMILIES = {"gpt2": Family(translate, Gguf("gpt2", read_gguf), tokenizer_class="GPT2Tokenizer")}
