"""The examples in the docs run, on a tiny model in place of the real one."""

import re

import pytest

from tests.helpers.common import ROOT, SMOLLM, examples

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_python_page(llama, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(examples(ROOT / "docs/python.md")).replace(SMOLLM, str(llama))
    exec(code, {"__name__": __name__})
    assert (tmp_path / "attention" / "layer.mlir").exists()
    # The root, blk, 3 blocks, 7 norms and the embedding: one notice from LLM, one from build.
    assert caplog.text.count("13 q_input quantizers are not on linear layers") == 2


@pytest.mark.slow
def test_the_page_on_torch_modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(ROOT / "docs/modules.md")), {"__name__": __name__})
    assert (tmp_path / "split" / "manifest.json").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
