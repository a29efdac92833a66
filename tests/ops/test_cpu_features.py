"""Kernels record the CPU features that they use, and compiling holds the processor to those."""

import json

import pytest

import sharktank_like as stl
from sharktank_like.bundle.folder import MANIFEST, Bundle
from sharktank_like.export.compiler import compile_bundle
from tests.helpers.common import exported

OLDER = ["--iree-llvmcpu-target-cpu=x86-64-v2"]


@pytest.mark.parametrize(
    ("scheme", "processor", "features"),
    [
        ("fp8", "znver4", ("avx512bf16", "avx512vbmi")),
        ("int4", "znver4", ("avx512vnni",)),
        ("int4", "x86-64-v3", ("avx2",)),
    ],
)
def test_the_manifest_has_the_features_in_use(llama, tmp_path, scheme, processor, features):
    bundle = exported(llama, tmp_path / "out", scheme, target=f"cpu:{processor}", skip_prefill=True)
    assert bundle.manifest.cpu_features == features
    with pytest.raises(stl.InputError, match=f"for {', '.join(features)}, which x86-64-v2 lacks"):
        compile_bundle(bundle, OLDER)


def test_an_older_manifest_lacks_the_field(llama, tmp_path):
    bundle = exported(llama, tmp_path / "out", "int4", target="cpu:x86-64-v3", skip_prefill=True)
    record = json.loads((bundle.folder / MANIFEST).read_text())
    assert record.pop("cpu_features") == ["avx2"]
    (bundle.folder / MANIFEST).write_text(json.dumps(record))
    with pytest.raises(stl.InputError, match="for avx2, which x86-64-v2 lacks"):
        compile_bundle(Bundle(bundle.folder), OLDER)
