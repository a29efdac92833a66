"""`compile_bundle`: compiles a bundle where it lies, without importing torch."""

from collections.abc import Sequence
from pathlib import Path

from sharktank_like.building.readme import write_readme
from sharktank_like.bundle.folder import Bundle
from sharktank_like.export import compiler
from sharktank_like.support.arguments import as_texts
from sharktank_like.support.files import PathLike


def compile_bundle(bundle: PathLike, *, compiler_flags: Sequence[str] = ()) -> list[Path]:
    """Returns the module of each stage. `compiler_flags` go to iree-compile, and win over ours."""
    flags, opened = as_texts(compiler_flags, "compiler_flags"), Bundle(bundle)
    compiler.compile_bundle(opened, flags)
    write_readme(opened)
    return [opened.folder / stage.vmfb for stage in opened.manifest.stages]
