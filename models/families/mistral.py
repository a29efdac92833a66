"""Mistral: Llama with a sliding window. Mixtral adds experts."""

from functools import partial

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, llama
from sharktank_like.models.families.family import Family, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import Module, Translation, expert_stacks
from sharktank_like.models.layers import MoE

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_SIZES = llama.SIZES | {"intermediate_size": 14336}
_MOE, _NEWER_MOE = "model.layers.{}.block_sparse_moe", "model.layers.{}.mlp"


def translate(config: Settings) -> Translation:
    config = config.with_defaults(sliding_window=4096, **_DEFAULTS).with_usual_sizes(**_SIZES)
    decoder = blocks.with_windows(llama.read_decoder(config, lenient=True), config)
    return Translation(decoder, llama.NAMES, (), llama.is_tied(config))


def translate_mixtral(config: Settings) -> Translation:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, **_DEFAULTS)
    config = config.with_usual_sizes(**_SIZES)
    expert = llama.read_feed_forward(config)
    count = config.size(config.spelling("num_experts", "num_local_experts"), 8)
    moe = MoE(expert, count, config.size("num_experts_per_tok", 2))
    decoder = blocks.with_windows(llama.read_decoder(config, lenient=True), config, per_layer=False)
    decoder = blocks.with_every_block(decoder, feed_forward=moe)
    names = {
        **llama.NAMES,
        "blk.{}.ffn_gate_inp": (Module(f"{_MOE}.gate"), Module(f"{_NEWER_MOE}.gate")),
        **expert_stacks(
            f"{_MOE}.experts", f"{_NEWER_MOE}.experts", ("w1", "w3", "w2"), expert.hidden_width
        ),
    }
    return Translation(decoder, names, (), llama.is_tied(config))


def describe(decoder: Decoder, biased: set[str], per_layer: bool = False) -> Options:
    return llama.describe_decoder(decoder) | blocks.describe_windows(decoder, per_layer)


def describe_mixtral(decoder: Decoder, biased: set[str]) -> Options | None:
    moe = decoder.blocks[0].feed_forward
    if not isinstance(moe, MoE):
        return None
    experts = {"num_local_experts": moe.expert_count, "num_experts_per_tok": moe.chosen_count}
    return describe(decoder, biased) | experts


_MINISTRAL = Writer("MinistralForCausalLM", partial(describe, per_layer=True))
# GGUF has them as Llama. transformers takes their tokenizer.json as it is, whatever class it names.
_family = partial(Family, forces_tokenizer=True)
FAMILIES = {
    "mistral": _family(translate, writer=Writer("MistralForCausalLM", describe)),
    "ministral": _family(translate, writer=_MINISTRAL),
    "mixtral": _family(translate_mixtral, writer=Writer("MixtralForCausalLM", describe_mixtral)),
}
