"""InternLM, which is Llama with its own options, and InternLM2, which also has its own names."""

from sharktank_like.models.families import llama
from sharktank_like.models.families.family import Family, Gguf
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Place, Translation, fused_attention

_INTERNLM2_NAMES: dict[str, Place] = {
    "token_embd": "model.tok_embeddings",
    "blk.{}.attn_norm": "model.layers.{}.attention_norm",
    "blk.{}.attn_output": "model.layers.{}.attention.wo",
    "blk.{}.ffn_norm": "model.layers.{}.ffn_norm",
    "blk.{}.ffn_gate": "model.layers.{}.feed_forward.w1",
    "blk.{}.ffn_up": "model.layers.{}.feed_forward.w3",
    "blk.{}.ffn_down": "model.layers.{}.feed_forward.w2",
    "output_norm": "model.norm",
    "output": "output",
}


def translate(config: Settings) -> Translation:
    rotary = config.section("rotary")
    kind = rotary.choice("type", {"origin": "default", "dynamic": "dynamic"}, "dynamic")
    rope = {"rope_type": kind, "rope_theta": rotary.number("base", 10000)}
    rotary.expect(scaling_factor=1)
    rotary.refuse_unread()
    decoder = llama.read_decoder(config.with_defaults(rope_parameters=rope))
    biased = llama.ATTENTION_NAMES if config.flag("bias", True) else ()
    return Translation(decoder, llama.NAMES, biased, llama.is_tied(config))


def translate_internlm2(config: Settings) -> Translation:
    decoder = llama.read_decoder(config)
    attention = decoder.blocks[0].attention
    fused = fused_attention("model.layers.{}.attention.wqkv", attention, per_kv_head=True)
    biased = llama.ATTENTION_NAMES if config.flag("bias", True) else ()
    return Translation(decoder, _INTERNLM2_NAMES | fused, biased, llama.is_tied(config))


FAMILIES = {
    "internlm": Family(translate),
    "internlm2": Family(translate_internlm2, Gguf("internlm2", llama.read_gguf, is_paired=True)),
}
