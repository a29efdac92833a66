"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, and a shared one behind a gate."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, experts, gguf_metadata, llama, qwen2
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import Translation
from sharktank_like.models.layers import FeedForward, MoE
from sharktank_like.ops.experts import Weighting

SIZES = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}
_DEFAULTS = {
    "num_key_value_heads": 16,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


def translate(config: Settings) -> Translation:
    config = config.with_defaults(**_DEFAULTS).with_usual_sizes(**SIZES)
    decoder = llama.read_decoder(config, lenient=True)
    is_on, end = config.flag("use_sliding_window", False), config.integer("max_window_layers", 28)
    usual = [is_on and index % 2 == 0 and index < end for index in range(len(decoder.blocks))]
    decoder = read_experts(blocks.read_mixed_windows(decoder, config, usual, is_on=is_on), config)
    names = {**llama.NAMES, **experts.names(config, "shared_expert")}
    biased = llama.QKV if config.flag("qkv_bias", True) else ()
    return Translation(decoder, names, biased, llama.is_tied(config))


def read_experts(decoder: Decoder, config: Settings) -> Decoder:
    if config.get("num_experts") == 0:
        return decoder
    moe = read_moe(config, config.flag("norm_topk_prob", False))
    step, dense = config.size("decoder_sparse_step", 1), config.block_numbers("mlp_only_layers", ())
    return blocks.with_experts(decoder, moe, lambda n: n not in dense and (n + 1) % step == 0)


def read_moe(config: Settings, is_normalized: bool) -> MoE:
    return MoE(
        llama.read_feed_forward(config, "moe_intermediate_size"),
        config.size("num_experts"),
        config.size("num_experts_per_tok"),
        "softmax_of_chosen" if is_normalized else "softmax_of_all",
        shared=llama.read_feed_forward(config, "shared_expert_intermediate_size"),
        gates_shared=True,
    )


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    decoder = gguf_metadata.read_rms_normed(config, config.size("feed_forward_length"))
    decoder = blocks.with_every_block(decoder, feed_forward=read_gguf_moe(config, "softmax_of_all"))
    return replace(decoder, window_cache=True)


def read_gguf_moe(config: Settings, weighting: Weighting) -> MoE:
    """The first files have only `feed_forward_length`."""
    counts = config.size("expert_count"), config.size("expert_used_count")
    dense = config.count("feed_forward_length", 0)
    expert = FeedForward(config.size("expert_feed_forward_length", dense // counts[1] or None))
    shared = FeedForward(config.size("expert_shared_feed_forward_length", dense or None))
    return MoE(expert, *counts, weighting, shared=shared, gates_shared=True)


def describe(decoder: Decoder, biased: set[str]) -> Options | None:
    options, moe = qwen2.describe_qwen3_moe(decoder, biased), blocks.first_moe(decoder)
    if options is None or moe is None or moe.shared is None:
        return None
    return {
        **options,
        **blocks.describe_windows(decoder, per_layer=True),
        "shared_expert_intermediate_size": moe.shared.hidden_width,
        "qkv_bias": "blk.{}.attn_q" in biased,
    }


_GGUF, _WRITER = Gguf("qwen2moe", read_gguf), Writer("Qwen2MoeForCausalLM", describe)
FAMILIES = {"qwen2_moe": Family(translate, _GGUF, _WRITER, "Qwen2Tokenizer")}
