"""Torch modules on this CPU, beside eager torch and ONNX Runtime."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from torch.nn import functional

import sharktank_like as stl

Inputs = dict[str, torch.Tensor]
Runner = Callable[[Inputs], torch.Tensor]

MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "ViT": "google/vit-base-patch16-224",
}
SHAPES = {"MiniLM": [(1, 32), (1, 128), (8, 128)], "ViT": [(1,), (4,)]}
_SECONDS_PER_TURN = 0.4
_PAUSE = 0.15  # each side's threads spin for a while after its last call


class Text(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask=attention_mask).last_hidden_state


class Image(Text):
    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values).last_hidden_state


def load(name: str, attention: str = "sdpa") -> torch.nn.Module:
    options = {"attn_implementation": attention, "add_pooling_layer": False}
    model = transformers.AutoModel.from_pretrained(MODELS[name], **options)
    return (Image if name == "ViT" else Text)(model).eval()


def inputs_for(name: str, shape: tuple[int, ...]) -> Inputs:
    """The text is our manual. The images are noise with the spectrum of photographs."""
    if name == "ViT":
        torch.manual_seed(0)
        octaves = (torch.randn(*shape, 3, 2**n, 2**n) * 0.7**n for n in range(1, 8))
        image = sum(functional.interpolate(x, 224, mode="bicubic") for x in octaves)
        return {"pixel_values": (image / 2).clamp(-1, 1)}
    (batch, length), manual = shape, Path(__file__).parents[1] / "docs" / "architecture.md"
    words = manual.read_text(encoding="utf-8").split()
    texts = [" ".join(words[row * length :][:length]) for row in range(batch)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    options = {"truncation": True, "max_length": length, "return_token_type_ids": False}
    return dict(tokenizer(texts, return_tensors="pt", **options))


def ours(name: str, scheme: str, folder: Path, threads: int) -> Runner:
    bundle, example = folder / f"{name}-{scheme}", inputs_for(name, (2, 24)[: len(SHAPES[name][0])])
    axes = {0: torch.export.Dim("batch", max=64)}
    axes |= {1: torch.export.Dim("length", max=512)} if name != "ViT" else {}
    if not bundle.exists():
        shapes = dict.fromkeys(example, axes)
        stl.build_module(
            load(name), (), bundle, kwargs=example, dynamic_shapes=shapes, scheme=scheme
        )
    module = stl.CompiledModule(bundle, threads=threads)
    return lambda inputs: module(**inputs)


def onnx_files(name: str, folder: Path) -> dict[str, list[Path]]:
    """By type: the plain export, and what ONNX Runtime's optimizer for transformers makes of it."""
    floats = [folder / f"{name}-{kind}.onnx" for kind in ("plain", "fused")]
    ints = [path.with_suffix(".int8.onnx") for path in floats]
    if not ints[-1].exists():
        module, example = load(name, "eager"), inputs_for(name, SHAPES[name][-1])
        axes = {0: "batch"} if name == "ViT" else {0: "batch", 1: "length"}
        names = {"input_names": list(example), "dynamic_axes": dict.fromkeys(example, axes)}
        torch.onnx.export(module, tuple(example.values()), floats[0], dynamo=False, **names)
        config = module.model.config
        sizes = config.num_attention_heads, config.hidden_size
        fused = optimize_model(str(floats[0]), config.model_type, *sizes)
        fused.save_model_to_file(str(floats[1]))
        for source, target in zip(floats, ints, strict=True):
            quantize_dynamic(
                source,
                target,
                op_types_to_quantize=["MatMul", "Attention"],
                per_channel=True,
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
    return {"float": floats, "int8": ints}


def onnx_runtime(path: Path, threads: int) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)

    def run(inputs: Inputs) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {k: x.numpy() for k, x in inputs.items()})[0])

    return run


def milliseconds(call: Callable[[], object]) -> float:
    time.sleep(_PAUSE)
    call()
    times = []
    while sum(times) < _SECONDS_PER_TURN:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


@torch.inference_mode()
def compare(label: str, sides: dict[str, list[Runner]], inputs: Inputs, rounds: int) -> str:
    """A side with several runners is represented by its fastest."""
    calls = {side: [functools.partial(run, inputs) for run in own] for side, own in sides.items()}
    best = {side: min(own, key=milliseconds) for side, own in calls.items()}
    turns = [[milliseconds(call) for call in best.values()] for _ in range(rounds)]
    times, expected = dict(zip(best, np.array(turns).T, strict=True)), best["eager"]()
    pairs = ("eager", "our float"), ("ORT float", "our float"), ("ORT int8", "our int8")
    cosines = (
        functional.cosine_similarity(best[side](), expected, -1).mean() for side in pairs[-1][::-1]
    )
    cells = [f"{np.median(own):.1f}" for own in times.values()]
    cells += [f"{np.median(times[peer] / times[own]):.2f}" for peer, own in pairs]
    return " | ".join(["", label, *cells, *(f"{cosine:.4f}" for cosine in cosines), ""]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the bundles for another run")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(args.threads)

    columns = ["Work", "Eager", "Our float", "ORT float", "Our int8", "ORT int8"]
    columns += ["Float over eager", "Float over ORT", "Int8 over ORT", "Our cosine", "ORT's cosine"]
    rows = ["| " + " | ".join(columns) + " |", "|---" * len(columns) + "|"]
    for name in args.models:
        eager, files = load(name), onnx_files(name, args.folder)
        sides: dict[str, list[Runner]] = {"eager": [lambda inputs, eager=eager: eager(**inputs)]}
        for kind, scheme in (("float", "none"), ("int8", "int8")):
            sides[f"our {kind}"] = [ours(name, scheme, args.folder, args.threads)]
            sides[f"ORT {kind}"] = [onnx_runtime(path, args.threads) for path in files[kind]]
        for shape in SHAPES[name]:
            label = f"{name}, {' x '.join(map(str, shape))}"
            rows.append(compare(label, sides, inputs_for(name, shape), args.rounds))
    print("\n".join(rows))


if __name__ == "__main__":
    main()
