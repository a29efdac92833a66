"""GLM-4.5 and later: DeepSeek-V3's experts, with plain attention and rotary on half a head."""

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, experts, gguf_metadata, llama, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import Translation

_SIZES = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
}
_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "num_mtp_layers": 1,
}


def translate(config: Settings) -> Translation:
    config = config.with_defaults(**_DEFAULTS).with_usual_sizes(**_SIZES)
    positions = rope.read_partial_rotary(config, llama.read_head_dim(config), 0.5)
    decoder = llama.read_decoder_with(config, *positions)
    if config.flag("use_qk_norm", False):
        decoder = blocks.with_every_attention(decoder, qk_norm=decoder.norm)
    decoder = experts.after_dense_blocks(decoder, config, experts.read_biased_routed(config))
    names = {**llama.NAMES, **llama.QK_NORM_NAMES, **experts.names(config, "shared_experts")}
    biased = llama.QKV if config.flag("attention_bias", False) else ()
    skipped = experts.skipped(decoder, config)
    return Translation(decoder, names, biased, llama.is_tied(config), skipped=skipped)


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    decoder = gguf_metadata.read_rms_normed(config, config.size("feed_forward_length"))
    if "blk.0.attn_q_norm.weight" in tensors:
        decoder = blocks.with_every_attention(decoder, qk_norm=decoder.norm)
    return experts.read_gguf(decoder, config, tensors)


def describe(decoder: Decoder, biased: set[str]) -> Options | None:
    if (moe := blocks.first_moe(decoder)) is None or moe.shared is None:
        return None
    return llama.describe_decoder(decoder) | {
        "partial_rotary_factor": rope.describe_share(decoder),
        "attention_bias": "blk.{}.attn_q" in biased,
        "use_qk_norm": decoder.blocks[0].attention.qk_norm is not None,
        "first_k_dense_replace": [block.feed_forward for block in decoder.blocks].index(moe),
        "moe_intermediate_size": moe.expert.hidden_width,
        "n_routed_experts": moe.expert_count,
        "n_shared_experts": moe.shared.hidden_width // moe.expert.hidden_width,
        "num_experts_per_tok": moe.chosen_count,
        "norm_topk_prob": moe.weighting == "sigmoid_normalized",
        "routed_scaling_factor": moe.weight_factor,
        "n_group": moe.groups.count if moe.groups else 1,
        "topk_group": moe.groups.kept if moe.groups else 1,
        "num_nextn_predict_layers": 0,
    }


_GGUF = Gguf("glm4moe", read_gguf, names=lambda _: gguf_metadata.SECOND_NORM)
_WRITER = Writer("Glm4MoeForCausalLM", describe)
FAMILIES = {"glm4_moe": Family(translate, _GGUF, _WRITER, forces_tokenizer=True)}
