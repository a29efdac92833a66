"""`build_module`, along each of its axes: scheme, target, sharding, and what validation finds."""

import json
import shutil

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.scheme_catalog import SCHEMES
from sharktank_like.ops.kernels.shared.formulas import ACTIVATIONS
from tests.helpers.common import apart, randomize, slow_but
from tests.helpers.kernels import instructions_of
from tests.helpers.modules import (
    PLAN,
    Function,
    assert_close,
    build_encoder,
    encoder,
    encoder_inputs,
)

IDS, KWARGS = encoder_inputs(3, 21)


def test_the_commands_take_the_bundle(module_bundle, command, tmp_path):
    bundle = shutil.copytree(module_bundle, tmp_path / "copy")
    shown = command("inspect", bundle).out
    assert "ids: int64[batch, length]" in shown
    assert "output['more'][0]: float32[batch, 5]" in shown
    assert "a call" in command("benchmark", bundle).out
    assert command("compile", bundle).status == 0
    checked = command("validate", bundle)
    assert checked.status == 0
    assert "validate_bundle(bundle, model=...)" in checked.err
    assert "CompiledModule" in command("generate", bundle, "--prompt=hello").err


def test_weights_are_external_and_the_heavy_ops_are_ours(module_bundle):
    manifest = Bundle(module_bundle).manifest
    assert "dense_resource" not in (module_bundle / "model.mlir").read_text()
    assert {"fused_linear", "attend", "norm", "activate"} <= {use.op for use in manifest.kernels}


def test_a_bundle_is_validated_again_against_its_module(module_bundle, tmp_path):
    bundle = shutil.copytree(module_bundle, tmp_path / "copy")
    report = stl.validate_bundle(bundle, model=encoder())
    assert report.passed
    assert len({check.entry for check in report.checks}) == 3  # at other sizes too
    with pytest.raises(stl.InputError, match="head"):
        other = encoder()
        other.head = nn.Linear(64, 6)
        stl.validate_bundle(bundle, model=other)


@pytest.mark.parametrize("scheme", slow_but(["fp8"], SCHEMES))
def test_every_scheme(scheme, tmp_path):
    options = {"group_size": 32} if "int4" in scheme else {}
    assert build_encoder(tmp_path / "out", scheme, **options).passed
    quantized = stl.load_module(encoder(), tmp_path / "out/dataset.irpa")
    got = stl.CompiledModule(tmp_path / "out")(IDS, **KWARGS)
    assert_close(got, quantized(IDS, **KWARGS), 0.05)
    assert_close(got, encoder()(IDS, **KWARGS), 0.4)


@pytest.mark.slow
def test_a_quantized_module_is_built_as_it_is(tmp_path):
    model, x = randomize(nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 4))), torch.randn(5, 64)
    quantized = stl.quantize_module(model, "int8", exclude=["1"])
    stl.build_module(quantized, (x,), tmp_path / "out", exact=True)
    assert_close(stl.CompiledModule(tmp_path / "out")(x), quantized(x))
    assert len(Bundle(tmp_path / "out").manifest.layer_formats) == 2


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["none", "fp8", "int8"])
@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("kernels", ["triton", "portable"])
def test_gpus_get_matrix_instructions(kernels, target, scheme, tmp_path):
    report = build_encoder(tmp_path / "out", scheme, target=target, gpu_kernels=kernels)
    assert "NOT tested" in str(report)
    if kernels == "triton":
        code = Bundle(tmp_path / "out").manifest.compilation.machine_code
        assert all(instructions_of(code, "linear|attend"))


@pytest.mark.slow
@pytest.mark.usefixtures("vulkan")
@pytest.mark.parametrize("scheme", ["none", "fp8"])
def test_it_runs_on_vulkan(scheme, tmp_path):
    script = (
        "import sys; from tests.helpers.modules import *\n"
        "print(build_encoder(sys.argv[1], sys.argv[2], target='vulkan'))\n"
        "ids, kwargs = encoder_inputs(3, 21)\n"
        "got = stl.CompiledModule(sys.argv[1])(ids, **kwargs)\n"
        "assert_close(got, stl.quantize_module(encoder(), sys.argv[2])(ids, **kwargs), 0.05)"
    )
    assert "It ran on" in apart("-c", script, tmp_path / "out", scheme)


@pytest.mark.parametrize("scheme", slow_but(["none"], ["none", "fp8", "int8"]))
def test_tensor_parallelism_follows_a_plan(scheme, tmp_path, caplog):
    plan = PLAN | {"layer.linear1": ColwiseParallel(), "layer.linear2": RowwiseParallel()}
    build_encoder(tmp_path / "out", scheme, tensor_parallelism_size=2, tensor_parallel_plan=plan)
    assert "gather" not in caplog.text
    expected = stl.quantize_module(encoder(), scheme)(IDS, **KWARGS)
    got = stl.CompiledModule(tmp_path / "out")(IDS, **KWARGS)
    assert_close(got, expected, 1e-4 if scheme == "none" else 0.05)
    for device in Bundle(tmp_path / "out").manifest.devices:
        assert any("linear2" in name and ".rank" in name for name in device.parameters)
    assert stl.validate_bundle(tmp_path / "out", model=encoder()).passed


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_a_split_that_cuts_heads_is_gathered(target, tmp_path, caplog):
    options = {"tensor_parallelism_size": 3, "tensor_parallel_plan": PLAN | {"head": "colwise"}}
    assert build_encoder(tmp_path / "out", target=target, **options).passed
    assert "ops.attend in layer.self_attn" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallelism_size": 2}, "give both"),
        ({"tensor_parallel_plan": {"head": "diagonal"}}, "colwise or rowwise"),
        (
            {"tensor_parallelism_size": 2, "tensor_parallel_plan": {"tail": "colwise"}},
            "'tail' in the tensor-parallel plan is no linear layer",
        ),
        ({"bs_decode": [2]}, "--bs-decode is for our own decoders"),
        ({"schema": "fp8"}, "schema"),
        ({"exclude": ["tail"], "scheme": "fp8"}, "tail"),
    ],
)
def test_wrong_options_are_refused(options, message, tmp_path):
    with pytest.raises(stl.InputError, match=message):
        build_encoder(tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_wrong_kernel_is_found_in_its_submodule(tmp_path, monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "relu", lambda x: x.at_least(-0.01))
    inner = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    model = randomize(nn.Sequential(nn.Linear(8, 8), inner, nn.Linear(8, 2)))
    with pytest.raises(stl.ValidationError) as raised:
        stl.build_module(model, (torch.randn(4, 8),), tmp_path / "out", scheme="none")
    report = raised.value.report
    assert report.first_divergent_submodule == "1.1"
    assert f"the submodule 1.1, at ops.{ops.activate.name}" in report.verdict()
    assert json.loads(json.dumps(report.to_json()))["first_divergent_submodule"] == "1.1"
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_code_that_traces_differently_is_found_in_its_submodule(tmp_path):
    shifty = Function(lambda x: x * (2 if torch.compiler.is_exporting() else 3))
    model = randomize(nn.Sequential(nn.Linear(8, 8), shifty, nn.Linear(8, 2)))
    with pytest.raises(stl.ValidationError) as raised:
        stl.build_module(model, (torch.randn(4, 8),), tmp_path / "out", scheme="none")
    assert raised.value.report.first_divergent_submodule == "1"


def test_importing_leaves_the_users_logging_alone():
    script = "import logging, sharktank_like as s; s.build_module; print(logging.root.handlers)"
    assert apart("-c", script) == "[]\n"
