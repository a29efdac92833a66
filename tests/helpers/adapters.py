"""Adapters that PEFT writes, with every trained tensor at random."""

import json
import shutil
import warnings

import peft
import safetensors.torch
import torch


def write_adapter(model, folder, base=None, **options):
    """Returns PEFT's model, which is not merged. `base` is what the config names."""
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options
    model.name_or_path = model.config.name_or_path = str(base or "")
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(**options))
        torch.manual_seed(1)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return adapted.eval()


def edited_adapter(folder, destination, config=None, tensors=None):
    """`config` updates adapter_config.json, and `tensors` changes the state dict."""
    shutil.copytree(folder, destination)
    path = destination / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (config or {})))
    if tensors:
        state = safetensors.torch.load_file(folder / "adapter_model.safetensors")
        tensors(state)
        safetensors.torch.save_file(state, destination / "adapter_model.safetensors")
    return destination


@torch.no_grad()
def logits_of(model, tokens):
    return model(input_ids=torch.tensor([tokens])).logits[0]
