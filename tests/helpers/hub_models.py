"""Tiny Hugging Face models that are not our decoders."""

import torch
import transformers

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": 99, "max_position_embeddings": 40}
IMAGE = SIZES | {"image_size": 16, "patch_size": 8}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
MODELS = {
    "bert": ("BertForSequenceClassification", TEXT),
    "roberta": ("RobertaModel", TEXT | {"type_vocab_size": 1}),
    "distilbert": (
        "DistilBertForMaskedLM",
        {"vocab_size": 99, "dim": 16, "hidden_dim": 20, "n_layers": 1, "n_heads": 2},
    ),
    "mpnet": ("MPNetModel", TEXT),
    "vit": ("ViTForImageClassification", IMAGE),
    "dinov2": ("Dinov2Model", IMAGE),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {"vocab_size": 99, "d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
        | {"max_source_positions": 10, "max_target_positions": 30, "decoder_start_token_id": 1}
        | TOKENS,
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 99, "d_model": 16, "d_kv": 8, "d_ff": 20, "num_layers": 1, "num_heads": 2},
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        SIZES | {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2},
    ),
    "gemma": ("GemmaForCausalLM", TEXT | {"num_key_value_heads": 1, "head_dim": 8}),
    "gemma2": (
        "Gemma2ForCausalLM",
        TEXT | {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 8},
    ),
    "clip": ("CLIPModel", {"text_config": TEXT | TOKENS, "vision_config": IMAGE}),
}


def write(name, folder):
    kind = getattr(transformers, MODELS[name][0])
    torch.manual_seed(0)
    model = kind(kind.config_class(**MODELS[name][1])).eval()
    model.save_pretrained(folder)
    return model
