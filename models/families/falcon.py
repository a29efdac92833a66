"""Falcon: multi-query, the new decoder with grouped queries, and the ALiBi models."""

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, bloom, gguf_metadata, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import ACTIVATIONS, Translation, fused_attention
from sharktank_like.models.layers import Attention, Block, FeedForward, Norm, Residual
from sharktank_like.models.positions import alibi_slopes

_PARALLEL_NORMS = {
    "blk.{}.attn_norm": "transformer.h.{}.ln_attn",
    "blk.{}.ffn_norm": "transformer.h.{}.ln_mlp",
}


def translate(config: Settings) -> Translation:
    config = config.with_defaults(multi_query=True, parallel_attn=True).with_usual_sizes(
        vocab_size=65024, hidden_size=4544, num_hidden_layers=32, num_attention_heads=71
    )
    width = config.size(config.spelling("n_embed", "hidden_size"))
    is_new = config.flag("new_decoder_architecture", False)
    attention, length = _read_attention(config, width, is_new)
    activation = config.choice("activation", ACTIVATIONS, "gelu")
    feed_forward = FeedForward(config.size("ffn_hidden_size", 4 * width), activation, gated=False)
    norm = Norm(config.number("layer_norm_epsilon", 1e-5), centred=True)
    block = Block(attention, feed_forward, norm, _read_residual(config, is_new))

    names = bloom.NAMES | fused_attention(bloom.FUSED_ATTENTION, attention, per_kv_head=True)
    if block.residual == "parallel":
        names |= _PARALLEL_NORMS
    biased = {node for node in names if node.endswith("_norm")}
    if config.flag("bias", False):
        biased |= names.keys() - {"token_embd", "output"}
    decoder = blocks.repeated(block, config, width, length)
    return Translation(decoder, names, biased, config.flag("tie_word_embeddings", True))


def _read_attention(config: Settings, width: int, is_new: bool) -> tuple[Attention, int]:
    heads = config.size("num_attention_heads")
    is_multi_query = config.flag("multi_query", False) and not is_new
    sizes = heads, 1 if is_multi_query else config.size("num_kv_heads", heads), width // heads
    if config.flag("alibi", False):
        slopes = alibi_slopes(heads, (width / heads) ** -0.5)  # it adds them before it scales
        return Attention(*sizes, None, slopes=slopes), config.size("max_position_embeddings", 2048)
    rotary, length = rope.read_rotary(config, width // heads, lenient=True)
    return Attention(*sizes, rotary), length


def _read_residual(config: Settings, is_new: bool) -> Residual:
    if not config.flag("parallel_attn", False):
        if is_new:
            config.refuse("parallel_attn", "new_decoder_architecture needs it")
        return "sequential"
    if is_new:
        norms = config.size("num_ln_in_parallel_attn", 2, most=2)
        return "parallel" if norms == 2 else "parallel_one_norm"
    if config.get("num_ln_in_parallel_attn") == 2:
        config.refuse("num_ln_in_parallel_attn", "two norms need new_decoder_architecture")
    config.tolerate(num_ln_in_parallel_attn=1)
    return "parallel_one_norm"


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    residual = "parallel" if "blk.0.attn_norm_2.weight" in tensors else "parallel_one_norm"
    decoder = gguf_metadata.read_layer_normed(config, "gelu")
    return blocks.with_every_block(decoder, residual=residual)


def gguf_names(decoder: Decoder) -> dict[str, str]:
    norms = {"blk.{}.attn_norm": "blk.{}.attn_norm_2", "blk.{}.ffn_norm": "blk.{}.attn_norm"}
    return norms if decoder.blocks[0].residual == "parallel" else {}


def describe(decoder: Decoder, biased: set[str]) -> Options:
    block = decoder.blocks[0]
    attention, layer = block.attention, blocks.dense_layer(decoder)
    is_grouped = 1 < attention.kv_head_count < attention.head_count
    return rope.describe_rotary(decoder) | {
        "layer_norm_epsilon": decoder.norm.epsilon,
        "new_decoder_architecture": block.residual == "parallel" or is_grouped,
        "multi_query": attention.kv_head_count == 1,
        "num_kv_heads": attention.kv_head_count,
        "parallel_attn": block.residual != "sequential",
        "num_ln_in_parallel_attn": 2 if block.residual == "parallel" else 1,
        "alibi": attention.rotary is None,
        "bias": "blk.{}.attn_output" in biased,
        "ffn_hidden_size": layer.hidden_width,
        "activation": layer.activation.replace("gelu_tanh", "gelu_new"),
    }


_GGUF = Gguf("falcon", read_gguf, names=gguf_names)
_WRITER = Writer("FalconForCausalLM", describe)
_LINEARS = ("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h")
_CLASSES = dict.fromkeys(_LINEARS, "FalconLinear")
FAMILIES = {"falcon": Family(translate, _GGUF, _WRITER, linear_classes=_CLASSES)}
