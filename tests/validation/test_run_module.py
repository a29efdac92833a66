"""What becomes of a crash of `iree-run-module`, which a script plays."""

import pytest

from sharktank_like.bundle.manifest import Port, Signature
from sharktank_like.runtime.drivers import Devices
from sharktank_like.support.errors import InputError
from sharktank_like.validation import run_module

WRITE = "printf '\\1\\2' > 0.bin"
CRASH = "kill -SEGV $$"
CRASH_ONCE = f"[ -e crashed ] || {{ touch crashed; {CRASH}; }}"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(lines, ranks):
        (tool := tmp_path / "tool").write_text("\n".join(["#!/bin/sh", "ulimit -c 0", *lines]))
        tool.chmod(0o755)
        monkeypatch.setattr(run_module, "runtime_tool", lambda _: str(tool))
        devices = Devices("local-task", (0,) * ranks)
        runner = run_module.ModuleRunner(tmp_path / "model.vmfb", {}, devices, tmp_path)
        return runner.run("entry", Signature((), (Port("y", "int8", (2,)),)), {})

    return run


def test_a_crash_in_closing_several_devices_is_run_again(run, caplog):
    assert run([WRITE, CRASH_ONCE], ranks=2)["y"].load().tolist() == [1, 2]
    assert "crashed while it closed its devices" in caplog.text


@pytest.mark.parametrize(
    ("lines", "ranks"), [([WRITE, CRASH], 2), ([CRASH_ONCE, WRITE], 2), ([WRITE, CRASH_ONCE], 1)]
)
def test_any_other_crash_is_an_error(run, lines, ranks):
    with pytest.raises(InputError, match=r"could not run entry .* status -11"):
        run(lines, ranks)
