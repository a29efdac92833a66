"""Llama 1 to 3, and the models that share their architecture, such as SmolLM and TinyLlama."""

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families.settings import MOST_BLOCKS, Settings
from sharktank_like.models.families.translation import ACTIVATIONS, Translation, read_rotary
from sharktank_like.models.layers import Attention, Block, FeedForward, Norm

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


def translate(config: Settings) -> Translation:
    config.expect(rope_interleaved=False, sliding_window=None, is_causal=True)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", width // heads)
    context_length = config.size("max_position_embeddings", 2048)
    norm = Norm(config.number("rms_norm_eps", 1e-6))
    block = Block(
        Attention(
            heads,
            config.size("num_key_value_heads", heads),
            head_dim,
            read_rotary(config, head_dim, context_length),
        ),
        FeedForward(
            config.size("intermediate_size"), config.choice("hidden_act", ACTIVATIONS, "silu")
        ),
        norm,
    )
    blocks = (block,) * config.size("num_hidden_layers", most=MOST_BLOCKS)
    biased = [
        *(ATTENTION_NAMES if config.flag("attention_bias", False) else ()),
        *(FEED_FORWARD_NAMES if config.flag("mlp_bias", False) else ()),
    ]
    decoder = Decoder(config.size("vocab_size"), width, context_length, blocks, norm)
    return Translation(decoder, NAMES, biased, config.flag("tie_word_embeddings", False))
