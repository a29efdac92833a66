"""Baichuan 1 and 2. The 7B models have rotary positions, and the 13B ones ALiBi.

Neither difference is an option: each model ships its own code. We go by what else the configs show.
"""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, llama
from sharktank_like.models.families.family import Family, Gguf
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Module, Translation, fused_attention
from sharktank_like.support.reporting import notice

_WIDTH_7B, _WIDTH_13B, _BLOCKS_13B = 4096, 5120, 40
_VOCABULARY_1, _VOCABULARY_2 = 64000, 125696


def translate(config: Settings) -> Translation:
    decoder = llama.read_decoder(config)
    width, vocabulary = decoder.width, decoder.vocabulary_size
    has_length = "max_position_embeddings" in config
    has_alibi = width == _WIDTH_13B or (width != _WIDTH_7B and not has_length)
    is_second = vocabulary >= _VOCABULARY_2 or "z_loss_weight" in config
    if width not in (_WIDTH_7B, _WIDTH_13B) or vocabulary not in (_VOCABULARY_1, _VOCABULARY_2):
        notice(
            f"no published Baichuan has these sizes; reading it as Baichuan {2 if is_second else 1}"
            f" with {'ALiBi' if has_alibi else 'rotary positions'}"
        )
    if has_alibi:
        decoder = blocks.with_alibi(decoder)
    length = config.size(config.spelling("max_position_embeddings", "model_max_length"), 4096)
    names = {
        **llama.NAMES,
        **fused_attention("model.layers.{}.self_attn.W_pack", decoder.blocks[0].attention),
        "output": Module("lm_head", unit_rows=is_second),
    }
    if is_second:
        config.expect(tie_word_embeddings=False)
    return Translation(replace(decoder, context_length=length), names, (), llama.is_tied(config))


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    decoder = llama.read_gguf(config, tensors)
    return blocks.with_alibi(decoder) if len(decoder.blocks) == _BLOCKS_13B else decoder


FAMILIES = {"baichuan": Family(translate, Gguf("baichuan", read_gguf, is_paired=True))}
