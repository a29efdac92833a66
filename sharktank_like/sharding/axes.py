"""Which axis each weight and each intermediate result is split along.

A product's outputs are split, the next product's inputs are split to match, and that one's results
are summed. Whatever is not named here is whole on every rank. So every rank has a slice of every
expert, and the same work wherever a token is routed.
"""

from enum import Enum


class Axis(Enum):
    QUERIES = "query channels"
    KEYS = "key and value channels"
    KV_HEADS = "KV heads"
    HIDDEN = "feed-forward channels"
    ROUTED = "channels of an expert"
    SHARED = "channels of the shared expert"
    VOCABULARY = "tokens"


SPLIT_OUTPUTS = {
    "token_embd": Axis.VOCABULARY,
    "attn_q": Axis.QUERIES,
    "attn_k": Axis.KEYS,
    "attn_v": Axis.KEYS,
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
    "attn_output": Axis.QUERIES,
    "ffn_down": Axis.HIDDEN,
    "ffn_down_exps": Axis.ROUTED,
    "ffn_down_shexp": Axis.SHARED,
}
"""By node: the columns of its weight. Its bias goes to the first rank alone."""

SPLIT_TAPS = {
    **{node: axis for node, axis in SPLIT_OUTPUTS.items() if node != "token_embd"},
    **{f"{node}.premul_input": axis for node, axis in SPLIT_INPUTS.items()},
    "attn_q_norm": Axis.QUERIES,
    "attn_k_norm": Axis.KEYS,
    "rotary_q": Axis.QUERIES,
    "rotary_k": Axis.KEYS,
    "attention": Axis.QUERIES,
    "ffn_hidden": Axis.HIDDEN,
    "ffn_hidden_exps": Axis.ROUTED,
    "ffn_hidden_shexp": Axis.SHARED,
}
