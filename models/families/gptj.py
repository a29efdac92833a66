"""GPT-J: attention and the feed-forward layer side by side, and rotary on part of each head."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata, gpt2
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import Translation, paired_rotary
from sharktank_like.models.layers import Rotary

_BIASED_NAMES = {
    "blk.{}.attn_norm": "transformer.h.{}.ln_1",
    "blk.{}.ffn_up": "transformer.h.{}.mlp.fc_in",
    "blk.{}.ffn_down": "transformer.h.{}.mlp.fc_out",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
}
_ATTENTION = "transformer.h.{}.attn"


def translate(config: Settings) -> Translation:
    config = config.with_defaults(rotary_dim=64)
    config = config.with_usual_sizes(vocab_size=50400, n_embd=4096, n_layer=28, n_head=16)
    decoder = gpt2.read_decoder(config, 2048)
    plain = decoder.blocks[0].attention
    attention = replace(plain, rotary=Rotary(width=config.size("rotary_dim", plain.head_dim)))
    decoder = blocks.with_every_block(decoder, attention=attention, residual="parallel_one_norm")
    names = {
        "token_embd": "transformer.wte",
        **paired_rotary(f"{_ATTENTION}.q_proj", f"{_ATTENTION}.k_proj", attention),
        "blk.{}.attn_v": f"{_ATTENTION}.v_proj",
        "blk.{}.attn_output": f"{_ATTENTION}.out_proj",
        **_BIASED_NAMES,
    }
    return Translation(decoder, names, _BIASED_NAMES, config.flag("tie_word_embeddings", False))


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    decoder = gguf_metadata.read_layer_normed(config, "gelu_tanh")
    return blocks.with_every_block(decoder, residual="parallel_one_norm")


def describe(decoder: Decoder, biased: set[str]) -> Options:
    rotary, layer = decoder.blocks[0].attention.rotary, blocks.dense_layer(decoder)
    return {
        "layer_norm_epsilon": decoder.norm.epsilon,
        "rotary_dim": rotary and rotary.width,
        "n_inner": layer.hidden_width,
        "activation_function": layer.activation.replace("gelu_tanh", "gelu_new"),
    }


_GGUF, _WRITER = Gguf("gptj", read_gguf, is_paired=True), Writer("GPTJForCausalLM", describe)
FAMILIES = {"gptj": Family(translate, _GGUF, _WRITER, tokenizer_class="GPT2Tokenizer")}
