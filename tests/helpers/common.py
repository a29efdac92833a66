"""Tiny checkpoints written by transformers, and small things that many tests need."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import sharktank_like as stl
from sharktank_like.building.bundles import export
from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.export.compiler import compile_bundle, run_compiler
from sharktank_like.runtime.devices import Placement
from sharktank_like.validation.bundles import validate_bundle
from sharktank_like.validation.reference import find_reference
from sharktank_like.validation.scenario import choose_prompt

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
FP8 = torch.float8_e4m3fn
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# No size is a multiple of a vector or a panel.
TINY_LLAMA = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
    "attention_bias": True,
    "mlp_bias": True,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
TEXT = "It was the best of times, it was the worst of times; 1859 déjà vu, 你好. "
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)


def error(got, reference):
    got, reference = torch.as_tensor(got).double(), torch.as_tensor(reference).double()
    assert got.shape == reference.shape
    return ((got - reference).norm() / reference.norm()).item()


def slow_but(quick, values):
    return [v if v in quick else pytest.param(v, marks=pytest.mark.slow) for v in values]


def random_tokens(count, seed=0, vocabulary=97):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, vocabulary, (count,), generator=generator).tolist()


def randomize(model):
    """transformers starts biases at 0, norms at 1 and weights so small that faults would hide."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(0, parameter.shape[-1] ** -0.5)
        else:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer.normal_(0 if name.endswith("bias") else 1, 0.2)
    return model.eval()


def write_llama(folder, dtype=torch.float32, shard_size="1GB", tokenizer=False, **changes):
    config = transformers.LlamaConfig(**(TINY_LLAMA | changes))
    model = randomize(transformers.LlamaForCausalLM(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        write_tokenizer(folder, config.vocab_size)
    return folder


def write_tokenizer(folder, size):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    digits = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([digits, to_bytes])
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=to_bytes.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([TEXT, "the quick brown fox jumps over a lazy dog"], trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def reference_logits(folder, tokens):
    return reference_model(folder)(torch.tensor([tokens])).logits[0]


def edited_copy(folder, destination, config=None, tensors=None):
    """`config` updates config.json, and `tensors` is a function that changes the state dict."""
    shutil.copytree(folder, destination)
    if config:
        path = destination / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if tensors:
        state = safetensors.torch.load_file(folder / "model.safetensors")
        tensors(state)
        safetensors.torch.save_file(state, destination / "model.safetensors")
    return destination


def with_leaves(dataset, leaves):
    return stl.Dataset(dataset.properties, stl.Theta(dataset.root_theta.flatten() | leaves))


def exported(source, folder, scheme="none", **options):
    return export(source, folder, QuantizeOptions(scheme), ExportOptions(**options))


def compiled(source, folder, scheme="none", **options):
    compile_bundle(exported(source, folder, scheme, **options))
    return folder


def placed_ir(bundle, function):
    """A function's lines, once IREE has chosen a device for everything, if none share memory."""
    mlir = re.sub(
        r" attributes \{stream.topology.*>\}", "", (bundle.folder / "model.mlir").read_text()
    )
    printing = ["--compile-to=stream", "--mlir-print-ir-before=iree-stream-schedule-execution"]
    run = run_compiler("-", *printing, *bundle.manifest.target_flags, stdin=mlir)
    assert run.returncode == 0, run.stderr
    body = next(f for f in run.stderr.split("util.func") if f"{function}(" in f.partition("\n")[0])
    return body.partition("util.return")[0].splitlines()


def validate(folder, reference=None, prompt=None, placement=None):
    bundle = Bundle(folder)
    model, tokens = find_reference(bundle, reference), choose_prompt(bundle, prompt)
    return validate_bundle(bundle, model, tokens, placement or Placement())


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def apart(*arguments):
    """In another process, since an open lavapipe device keeps a core busy for good."""
    run = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout
