"""Which axis each weight and each intermediate result is split along.

A product's outputs are split, the next product's inputs are split to match, and that one's results
are summed. Whatever is not named here is whole on every rank. So every rank has a slice of every
expert, and the same work wherever a token is routed; or under expert parallelism, some whole ones.
"""

from enum import Enum


class Axis(Enum):
    QUERIES = "query channels"
    KEYS = "key channels"
    VALUES = "value channels"
    HEADS = "heads"
    ATTENDED = "channels of attention's result"
    HEAD_OUTPUTS = "channels that the heads hand on"
    PLAIN_QUERIES = "query channels without rotary"
    CONVOLVED = "channels of the convolution"
    KV_HEADS = "KV heads"
    HIDDEN = "feed-forward channels"
    ROUTED = "channels of an expert"
    SHARED = "channels of the shared expert"
    EXPERTS = "experts"
    VOCABULARY = "tokens"


SPLIT_OUTPUTS = {
    "token_embd": Axis.VOCABULARY,
    "attn_q": Axis.QUERIES,
    "attn_k": Axis.KEYS,
    "attn_v": Axis.VALUES,
    "attn_q_nope": Axis.PLAIN_QUERIES,
    "attn_gate": Axis.ATTENDED,
    "ssm_qkv": Axis.CONVOLVED,
    "ssm_gate": Axis.ATTENDED,
    "ssm_alpha": Axis.HEADS,
    "ssm_beta": Axis.HEADS,
    "ffn_gate": Axis.HIDDEN,
    "ffn_up": Axis.HIDDEN,
    "ffn_gate_exps": Axis.ROUTED,
    "ffn_up_exps": Axis.ROUTED,
    "ffn_gate_shexp": Axis.SHARED,
    "ffn_up_shexp": Axis.SHARED,
    "output": Axis.VOCABULARY,
}
"""By node: the rows of its weight, and its bias."""

SPLIT_INPUTS = {
    "attn_output": Axis.HEAD_OUTPUTS,
    "ssm_out": Axis.HEAD_OUTPUTS,
    "ffn_down": Axis.HIDDEN,
    "ffn_down_exps": Axis.ROUTED,
    "ffn_down_shexp": Axis.SHARED,
}
"""By node: the columns of its weight. Its bias goes to the first rank alone."""

SPLIT_PARAMETERS = {
    **dict.fromkeys(("attn_sinks", "attn_k_b", "attn_v_b", "ssm_a", "ssm_dt"), Axis.HEADS),
    "ssm_conv1d": Axis.CONVOLVED,
}
"""By node: its first axis."""

SPLIT_NORMS = {"attn_q_norm": Axis.QUERIES, "attn_k_norm": Axis.KEYS}
"""Likewise, where these span all heads."""

SPLIT_TAPS = {
    **{node: axis for node, axis in SPLIT_OUTPUTS.items() if node != "token_embd"},
    **{f"{node}.premul_input": axis for node, axis in SPLIT_INPUTS.items()},
    **SPLIT_NORMS,
    "attn_v_norm": Axis.VALUES,
    "rotary_q": Axis.QUERIES,
    "rotary_k": Axis.KEYS,
    **dict.fromkeys(("attn_k_b", "attention", "attn_gated"), Axis.ATTENDED),
    **dict.fromkeys(("ssm_recalled", "ssm_norm", "ssm_gated"), Axis.ATTENDED),
    "attn_v_b": Axis.HEAD_OUTPUTS,
    "ssm_conv1d": Axis.CONVOLVED,
    "logits": Axis.VOCABULARY,
    "ffn_hidden": Axis.HIDDEN,
    "ffn_hidden_exps": Axis.ROUTED,
    "ffn_hidden_shexp": Axis.SHARED,
}
