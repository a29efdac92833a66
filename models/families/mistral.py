"""Mistral: Llama with a sliding window. Mixtral adds experts."""

from dataclasses import replace

from sharktank_like.models.families import llama
from sharktank_like.models.families.blocks import with_blocks, with_windows
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Module, Translation, expert_stacks
from sharktank_like.models.layers import MoE

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_SIZES = llama.SIZES | {"intermediate_size": 14336}
_MIXTURE, _NEWER_MIXTURE = "model.layers.{}.block_sparse_moe", "model.layers.{}.mlp"


def translate(config: Settings) -> Translation:
    config = config.with_defaults(sliding_window=4096, **_DEFAULTS).with_usual_sizes(**_SIZES)
    decoder = with_windows(llama.read_decoder(config, lenient=True), config)
    return Translation(decoder, llama.NAMES, (), llama.is_tied(config))


def translate_mixtral(config: Settings) -> Translation:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, **_DEFAULTS)
    config = config.with_usual_sizes(**_SIZES)
    expert = llama.read_feed_forward(config)
    count = config.size(config.spelling("num_experts", "num_local_experts"), 8)
    mixture = MoE(expert, count, config.size("num_experts_per_tok", 2))
    decoder = with_windows(llama.read_decoder(config, lenient=True), config, per_layer=False)
    decoder = with_blocks(decoder, lambda _, block: replace(block, feed_forward=mixture))
    names = {
        **llama.NAMES,
        "blk.{}.ffn_gate_inp": (Module(f"{_MIXTURE}.gate"), Module(f"{_NEWER_MIXTURE}.gate")),
        **expert_stacks(
            f"{_MIXTURE}.experts",
            f"{_NEWER_MIXTURE}.experts",
            ("w1", "w3", "w2"),
            expert.hidden_width,
        ),
    }
    return Translation(decoder, names, (), llama.is_tied(config))
