"""What the families with a shared expert have in common."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, llama
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import PREDICTS_AHEAD, Module, Place, expert_stacks
from sharktank_like.models.layers import FeedForward, MoE
from sharktank_like.ops.experts import Groups, Weighting
from sharktank_like.support.limits import MOST_BLOCKS
from sharktank_like.support.reporting import notice

_MLP = "model.layers.{}.mlp"
_COUNTS_WITH_GROUPS = (160, 256)  # of experts, in DeepSeek-V2 and V3
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def names(config: Settings, shared: str) -> dict[str, Place]:
    """`shared` is what the family calls its shared expert."""
    stacks, width = f"{_MLP}.experts", config.size("moe_intermediate_size")
    return {
        "blk.{}.ffn_gate_inp": f"{_MLP}.gate",
        "blk.{}.ffn_score_bias": Module(f"{_MLP}.gate.e_score_correction_bias", bare=True),
        "blk.{}.ffn_gate_inp_shexp": f"{_MLP}.shared_expert_gate",
        **{f"blk.{{}}.ffn_{p[:-5]}_shexp": f"{_MLP}.{shared}.{p}" for p in _PROJECTIONS},
        **expert_stacks(stacks, stacks, _PROJECTIONS, width),
    }


def read_routed(config: Settings, count_key: str) -> MoE:
    """In DeepSeek's spelling, where the shared experts are one wider layer."""
    config.expect(moe_layer_freq=1)
    expert = llama.read_feed_forward(config, "moe_intermediate_size")
    count = config.size(config.spelling(count_key, "n_routed_experts"))
    shared_width = expert.hidden_width * config.count("n_shared_experts", 0)
    return MoE(
        expert,
        count,
        config.size("num_experts_per_tok"),
        "softmax_of_all",
        shared=replace(expert, hidden_width=shared_width) if shared_width else None,
        weight_factor=config.number("routed_scaling_factor"),
    )


def read_biased_routed(config: Settings) -> MoE:
    """DeepSeek-V3's routing: sigmoids, ranked with a learned bias, within the best groups."""
    config.expect(scoring_func="sigmoid", topk_method="noaux_tc")
    return replace(
        read_routed(config, "num_local_experts"),
        weighting="sigmoid_normalized" if config.flag("norm_topk_prob", False) else "sigmoid",
        biased_choice=True,
        groups=groups(config.size("n_group"), config.size("topk_group"), by_best=2),
    )


def groups(count: int, kept: int, by_best: int) -> Groups | None:
    return None if count == kept else Groups(count, kept, by_best)


def after_dense_blocks(decoder: Decoder, config: Settings, moe: MoE) -> Decoder:
    dense_count = config.count("first_k_dense_replace", 0)
    return blocks.with_experts(decoder, moe, lambda index: index >= dense_count)


def skipped(decoder: Decoder, config: Settings) -> dict[str, str]:
    """The layers for multi-token prediction are stored as further blocks."""
    key, depth = config.spelling("num_nextn_predict_layers", "num_mtp_layers"), len(decoder.blocks)
    extra = range(depth, depth + config.count(key, 0, MOST_BLOCKS))
    patterns = {f"model.layers.{index}.*": PREDICTS_AHEAD for index in extra}
    if config.get("n_shared_experts") == 0:
        patterns["*.mlp.shared_experts.*"] = "there are no shared experts"
    return patterns


def read_gguf(decoder: Decoder, config: Settings, tensors: set[str]) -> Decoder:
    """Adds the experts of DeepSeek and GLM."""
    is_biased = any(name.endswith(".exp_probs_b.bias") for name in tensors)
    is_sigmoid = config.size("expert_gating_func", 1 + is_biased, most=2) == 2
    if is_biased and not is_sigmoid:
        config.refuse("expert_gating_func", "exp_probs_b goes with the sigmoid, which is 2")
    weightings: tuple[Weighting, Weighting] = (
        ("sigmoid", "sigmoid_normalized") if is_sigmoid else ("softmax_of_all", "softmax_of_chosen")
    )
    expert = FeedForward(config.size("expert_feed_forward_length"))
    count, is_latent = config.size("expert_count"), decoder.blocks[0].attention.latent
    if "expert_group_count" not in config and is_latent and count in _COUNTS_WITH_GROUPS:
        notice("the GGUF records no groups of experts, so tokens choose among all, as in llama.cpp")
    counts = (config.count(f"expert_group{part}_count", 1) or 1 for part in ("", "_used"))
    shared_width = expert.hidden_width * config.count("expert_shared_count", 0)
    moe = MoE(
        expert,
        count,
        config.size("expert_used_count"),
        weightings[config.flag("expert_weights_norm", False)],
        shared=FeedForward(shared_width) if shared_width else None,
        biased_choice=is_biased,
        groups=groups(next(counts), next(counts), by_best=2 if is_sigmoid else 1),
        weight_factor=config.number("expert_weights_scale", 1),
    )
    dense_count = config.count("leading_dense_block_count", 0)
    return blocks.with_experts(decoder, moe, lambda index: index >= dense_count)
