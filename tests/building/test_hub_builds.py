"""`build` on Hugging Face models that are not our decoders."""

import pytest
import torch
import transformers

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.checkpoints.hf.modules import load_hub_module
from sharktank_like.models.families import FAMILIES
from tests.helpers.common import TEXT, slow_but
from tests.helpers.hub_models import MODELS, write
from tests.helpers.kernels import instructions_of
from tests.helpers.modules import assert_close

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PUBLISHED = {
    MINILM: ("AutoModel", None),
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", None),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", None),
    "openai/whisper-tiny": ("AutoModel", "encoder"),
    "google/flan-t5-small": ("AutoModel", "encoder"),
}


def resized(loaded, batch, length):
    """Other values, at other sizes than the example's."""
    torch.manual_seed(0)
    kwargs = dict(loaded.kwargs)
    for name, x in ((n, x) for n, x in loaded.kwargs.items() if torch.is_tensor(x)):
        for axis in loaded.dynamic_shapes[name] or {}:
            size = length if axis and not x.is_floating_point() else x.shape[axis] + 320
            x = x.index_select(axis, torch.arange(size if axis else batch) % x.shape[axis])
        kwargs[name] = x + torch.randn(x.shape) / 4 if x.is_floating_point() else x
    return kwargs


@pytest.mark.parametrize("name", slow_but(["bert"], MODELS))
def test_a_tiny_model(name, tmp_path, command, monkeypatch):
    monkeypatch.delitem(FAMILIES, name, raising=False)  # Gemma stands for decoders that we lack
    source, bundle = tmp_path / "source", tmp_path / "out"
    model = write(name, source)
    model.config.use_cache = False
    built = command("build", source, "-o", bundle, "--scheme=none")
    assert built.status == 0, built.out + built.err
    kwargs = resized(load_hub_module(source), 3, 13)
    got, expected = stl.CompiledModule(bundle)(**kwargs), model(**kwargs)
    assert type(got) is type(expected)
    assert_close(got[0], expected[0])
    if name == "bert":
        assert "submodules" in command("validate", bundle).out
        write("roberta", source)
        assert "has changed since" in command("validate", bundle).err


@pytest.mark.slow
def test_the_steps_one_at_a_time_with_a_plan(tmp_path, command):
    source, bundle = tmp_path / "source", tmp_path / "out"
    write("t5", source)
    plan = ["block.*.layer.1.DenseReluDense." + s for s in ("wi=colwise", "wo=rowwise")]
    flags = [f"--tensor-parallel-plan={each}" for each in plan]
    flags += ["--tensor-parallelism-size=2", "--submodule=encoder"]
    for step in (
        ("export", source, "-o", bundle, *flags),
        ("compile", bundle),
        ("validate", bundle),
    ):
        outcome = command(*step)
        assert outcome.status == 0, outcome.err
    assert len(Bundle(bundle).manifest.devices) == 2


def test_other_commands_point_to_build(tmp_path, command):
    write("bert", tmp_path / "source")
    refused = command("quantize", tmp_path / "source", "-o", tmp_path / "d.irpa")
    assert "`build` takes other models" in refused.err


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_matches_transformers(name, tmp_path):
    kind, part = PUBLISHED[name]
    stl.build(name, tmp_path / "out", scheme="none", submodule=part)
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    model = model.get_encoder() if part else model
    compiled, loaded = stl.CompiledModule(tmp_path / "out"), load_hub_module(name, part)
    for batch, length in ((1, 5), (3, 150)):
        kwargs = resized(loaded, batch, length)
        with torch.no_grad():
            assert_close(compiled(**kwargs)[0], model(**kwargs)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "target"), [("fp8", "h100"), ("int8", "mi300x")])
def test_a_published_model_for_a_gpu(scheme, target, tmp_path):
    assert stl.build(MINILM, tmp_path / "out", scheme=scheme, target=target).passed
    code = Bundle(tmp_path / "out").manifest.compilation.machine_code
    assert all(instructions_of(code, "linear|attend"))


@pytest.mark.slow
def test_a_text_calibrates_a_text_model(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 20)
    options = {"scheme": "fp8-static", "calibration": tmp_path / "text.txt"}
    assert stl.build(MINILM, tmp_path / "out", calibration_length=64, **options).passed
    assert stl.validate_bundle(tmp_path / "out").passed
