"""docs/ops.md says what the code does."""

import inspect
import re

from sharktank_like import ops
from tests.helpers.common import ROOT, examples

PAGE = ROOT / "docs/ops.md"


def test_the_table_lists_every_op_with_its_parameters():
    listed = dict(re.findall(r"^\| `(\w+)\((.*?)\)` \|", PAGE.read_text(encoding="utf-8"), re.M))
    signatures = {name: inspect.signature(getattr(ops, name)) for name in ops.__all__}
    assert listed == {name: ", ".join(s.parameters) for name, s in signatures.items()}


def test_the_example_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = list(ops.activate.kernels)
    with monkeypatch.context() as patch:
        patch.setattr(ops.activate, "kernels", list(before))
        exec("\n".join(examples(PAGE)), {})
        assert ops.activate.kernels[-1].name == "plain_relu"
    assert ops.activate.kernels == before
