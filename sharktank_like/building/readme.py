"""Writes a bundle's README: what it is, how it was validated, and how to run it."""

import shlex
from pathlib import Path

from sharktank_like.bundle.folder import README, Bundle
from sharktank_like.bundle.manifest import ABI_TYPE_NAMES, FORWARD, Manifest, Port, Stage
from sharktank_like.bundle.pools import TABLES
from sharktank_like.bundle.publishing import is_our_readme, signed_readme
from sharktank_like.bundle.structure import labels_in
from sharktank_like.support.outputs import replacing
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import Tokenizer
from sharktank_like.validation.self_check import SelfCheck

_HEAD = """\
# {name}

A {kind} as an IREE module, made with sharktank-like. Run the commands in this folder.

- Quantization scheme: {scheme}
- Target: {target}
{details}

"""
_VALIDATION = """\
## Validation

{summary}

To check the files and the module on your own device, without the model's source:

    sharktank-like validate . --self-check

"""
_RUNNING = """\
## Running it

    sharktank-like generate . {prompt}

"""
_CALLING = """\
## Running it

In Python, with torch tensors or numpy arrays:

    import sharktank_like as stl
    outputs = stl.CompiledModule(".")(...)

With only IREE's runtime, call `forward`. `manifest.json` has its signature.

"""
_WITH_IREE = """\
With only the runtime of IREE {version}, this prints the scores for what follows the token 0.
`manifest.json` has each entry's signature.

{commands}

"""
_CUDA_LIBRARY = "It needs `libcuda.so` on the library path: a link to `libcuda.so.1` will do.\n\n"


def write_readme(bundle: Bundle) -> None:
    path, manifest = bundle.folder / README, bundle.manifest
    if path.exists() and not is_our_readme(path):
        notice(f"the bundle's {README} is not as we wrote it, so it stays as it is")
        return
    text = _HEAD.format(
        name=_code(manifest.model_name or Path(manifest.origin.source or "model").name),
        scheme=_code(manifest.describe_scheme()),
        target=_describe_target(manifest),
        kind="torch module" if manifest.interface else "language model",
        details="\n".join(
            f"- {label.capitalize()}: {_code(text)}" for label, text in describe_call(manifest)
        )
        or f"- Context: {manifest.max_seq_len} tokens",
    )
    if not manifest.origin.has_weights:
        text += "It was exported with `--shapes-only`, so it has no weights and cannot run.\n\n"
    elif manifest.compilation is None:
        text += "It is neither compiled nor validated yet:\n\n    sharktank-like compile .\n\n"
    else:
        text += _validation(bundle) + (_CALLING if manifest.interface else _running(bundle))
    with replacing(path) as temporary:
        temporary.write_text(signed_readme(text), encoding="utf-8")


def describe_call(manifest: Manifest) -> list[tuple[str, str]]:
    """What a torch module takes and gives, as labelled lines."""
    if (interface := manifest.interface) is None:
        return []
    signature, results = manifest.stages[0].entries[FORWARD], labels_in(interface.result, "output")
    kinds = ["takes"] * len(signature.arguments) + ["gives"] * len(signature.results)
    labels = [*interface.argument_labels, *(results[number] for number in sorted(results))]
    ports = zip(kinds, labels, (*signature.arguments, *signature.results), strict=True)
    lines = [(k, f"{label}: {p.dtype}[{', '.join(map(str, p.shape))}]") for k, label, p in ports]
    for name, size in interface.sizes.items():
        lines.append(("size", f"{name} from {size.least}" + f" to {size.most}" * bool(size.most)))
    return lines


def generate_flags(bundle: Bundle) -> str | None:
    """The flags of a `generate` that works with this bundle."""
    options, tokenizer = bundle.manifest.options, Tokenizer.from_folder(bundle.folder)
    if options.skip_prefill or bundle.manifest.interface:
        return None
    prompt = '--prompt "Once upon a time"' if tokenizer else "--tokens 0"
    if tokenizer and tokenizer.chat_template:
        prompt = '--chat --prompt "Why is the sky blue?"'
    return prompt + " --max-new-tokens 1" * options.skip_decode


def _describe_target(manifest: Manifest) -> str:
    compilation, count = manifest.compilation, len(manifest.stages[0].devices)
    text = _code(manifest.target) + (f", on {count} devices" if count > 1 else "")
    if compilation and compilation.architecture:
        text += f" ({compilation.architecture}; `manifest.json` lists the features that it needs)"
    return text


def _validation(bundle: Bundle) -> str:
    record, compilation = SelfCheck.read(bundle), bundle.manifest.compilation
    assert compilation is not None
    if record is None:
        return "## Validation\n\nIt is not validated yet:\n\n    sharktank-like validate .\n\n"
    if record.modules != compilation.digests:
        return _VALIDATION.format(summary="It was compiled again after it was last validated.")
    summary = "\n".join(f"    {line}".rstrip() for line in record.summary.splitlines())
    return (
        _VALIDATION.format(summary=summary) if record.passed else f"## Validation\n\n{summary}\n\n"
    )


def _running(bundle: Bundle) -> str:
    manifest, prompt = bundle.manifest, generate_flags(bundle)
    assert manifest.compilation is not None
    text = _RUNNING.format(prompt=prompt) if prompt else "## Running it\n\n"
    if manifest.gpu_driver == "cuda" and len(manifest.stages[0].devices) > 1:
        return text + "`iree-run-module` cannot run a module on several CUDA GPUs.\n\n"
    commands = [_run_module(manifest, number) for number in range(len(manifest.stages))]
    version = ".".join(manifest.compilation.iree_version.split(".")[:2])
    text += _WITH_IREE.format(version=version, commands="\n".join(commands))
    return text + _CUDA_LIBRARY * (manifest.gpu_driver == "cuda")


def _run_module(manifest: Manifest, number: int) -> str:
    """A pipeline's stages hand their results on in files."""
    stage, entry = manifest.stages[number], manifest.entries[0]
    driver, count = manifest.gpu_driver or "local-task", len(stage.devices)
    is_numbered = manifest.gpu_driver and count > 1  # Vulkan, which takes no number, has just one
    words = [
        "iree-run-module",
        f"--module={stage.vmfb}",
        *(f"--parameters={device.scope}={device.archive}" for device in stage.devices),
        *(f"--device={driver}" + (f"://{rank}" if is_numbered else "") for rank in range(count)),
        f"--function={entry}",
        *(_input(port, stage, number, manifest) for port in stage.entries[entry].arguments),
    ]
    if number < len(manifest.stages) - 1:
        words.append(f"--output=@hidden{number}.bin")
    return "    " + shlex.join(words)


def _input(port: Port, stage: Stage, number: int, manifest: Manifest) -> str:
    """One token in the first row. The other rows are not in use."""
    is_cache = any(port.name == cache.piece.name for _, cache in stage.caches)
    is_table = port.name in TABLES.values()
    free_size = 2 if is_cache else 1 if is_table else manifest.options.block_seq_stride
    shape = [free_size if isinstance(size, str) else size for size in port.shape]
    flag = "--input=" + "x".join([*map(str, shape), ABI_TYPE_NAMES[port.dtype]])
    if is_table or port.name == "seq_lens":
        return f"{flag}=" + ",".join(["1", *["0"] * (shape[0] - 1)])
    return f"{flag}=@hidden{number - 1}.bin" if port.name == "hidden" else flag


def _code(text: str) -> str:
    """Names come from users, and stay text."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return "`" + printable.replace("`", "'") + "`"
