"""Arguments that several commands share."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.support.arguments import as_path
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_text
from sharktank_like.support.outputs import refuse_overwriting
from sharktank_like.tools._command import add_switch

SOURCE_HELP = "a hub name, a Hugging Face or PEFT folder, or a .gguf, .irpa or torch file"
MODEL_HELP = f"a bundle, or {SOURCE_HELP}"


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def path(text: str) -> Path:
    try:
        return as_path(text, "it")
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def integers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(item) for item in text.replace(",", " ").split())
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 1,4") from None


def given(args: argparse.Namespace, *records: Any) -> dict[str, Any]:
    """The arguments that are fields of these options records, leaving out those not given."""
    names = (field.name for record in records for field in fields(record))
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="the config.json or params.json of a torch file that has none beside it",
    )


def add_lora(parser: argparse.ArgumentParser, base: str = "the source") -> None:
    parser.add_argument(
        "--lora",
        action="append",
        metavar="DIR",
        help=f"a PEFT adapter's folder or hub name, to merge into {base}; repeatable",
    )


def with_config(args: argparse.Namespace, source: str | None, *outputs: Any) -> Any:
    """`source` as it was given, or with --config, its Dataset."""
    if args.config is None:
        return source
    if source is None:
        raise InputError("--config describes a torch file, and none is named")
    for output in filter(None, outputs):  # a Dataset no longer tells which files it came from
        refuse_overwriting(source, output)
        refuse_overwriting(args.config, output)

    from sharktank_like.checkpoints.sources import load

    return load(source, config=args.config)


def add_export(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("export")

    def add(flag: str, kind: Any, metavar: str, description: str) -> None:
        default = getattr(ExportOptions, flag[2:].replace("-", "_"))
        default = ",".join(map(str, default)) if isinstance(default, tuple) else default
        description += "" if default is None else f" (default: {default})"
        group.add_argument(flag, type=kind, metavar=metavar, help=description)

    add(
        "--target", str, "NAME", "cpu for this machine, or a chip: cpu:znver4, gfx950, h100, vulkan"
    )
    add("--gpu-kernels", str, "KIND", "triton (the default where it is installed) or portable")
    add("--tensor-parallelism-size", positive, "N", "split every block between N devices")
    add("--pipeline-parallelism-size", positive, "M", "split the blocks between M modules")
    add("--max-seq-len", positive, "N", "the longest sequence (default: the model's context)")
    add("--bs-prefill", integers, "N,N", "batch sizes for prefill")
    add("--bs-decode", integers, "N,N", "batch sizes for decode; build has 1,4,8, or on a GPU 1,16")
    add("--block-seq-stride", positive, "N", "tokens per page of the cache")
    add("--device-block-count", positive, "N", "pages that config.json tells a server to allocate")
    add("--activation-dtype", str, "TYPE", "float32 (a CPU's default), float16 or bfloat16")
    add("--kv-cache-dtype", str, "TYPE", "float32, float16 (a CPU's default) or bfloat16")
    add("--top-k", positive, "K", "return the K best logits and their indices, not all logits")
    add_switch(group, "--exact", "on a CPU, do not round inputs to int8 or bfloat16 for speed")
    add_switch(group, "--expert-parallel", "give each tensor-parallel rank some whole experts")
    add_switch(group, "--window-cache", "give layers with a window pages of their own")
    add_switch(group, "--skip-prefill", "leave out the prefill and score entries")
    add_switch(group, "--skip-decode", "leave out the decode entries")


def add_module(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a Hugging Face model that is not one of our decoders")
    group.add_argument("--submodule", metavar="NAME", help="take only this part, such as encoder")
    group.add_argument(
        "--tensor-parallel-plan",
        action="append",
        metavar="PATTERN=STYLE",
        help="split linear layers colwise or rowwise, as in 'layers.*.up=colwise'; repeatable",
    )


def add_generation(parser: argparse.ArgumentParser, default_length: str) -> None:
    add_switch(parser, "--parse-special", "in a chat, let control tokens in a message act")
    parser.add_argument(
        "--max-new-tokens", type=int, metavar="N", help=f"default: {default_length}"
    )
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before it; repeatable")
    add_switch(parser, "--ignore-eos", "go on past the end token")
    group = parser.add_argument_group("sampling")
    add_switch(group, "--model-defaults", "sample as the publisher says, but for the flags given")
    flags = (
        ("--temperature", float, "T", "default: 0, which is greedy"),
        ("--top-k", int, "K", "sample among the K likeliest tokens"),
        ("--top-p", float, "P", "sample among those that make up P"),
        ("--repetition-penalty", float, "R", "above 1, lowers seen tokens (default: the model's)"),
        ("--presence-penalty", float, "X", "is taken off the logit of each generated token"),
        ("--frequency-penalty", float, "X", "the same, for each time that it was generated"),
        ("--seed", int, "N", "makes sampling repeatable"),
    )
    for flag, kind, metavar, description in flags:
        group.add_argument(flag, type=kind, metavar=metavar, help=description)


def add_speculation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--speculate",
        metavar="ngram|DIR",
        help="decode faster, with drafts from the context or from a smaller bundle",
    )


def add_max_kl(parser: "argparse._ActionsContainer", baseline: str) -> None:
    description = f"exit with 1 if the KL divergence from {baseline} is more than X nats"
    parser.add_argument("--max-kl", type=float, metavar="X", help=description)


def add_placement(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running")
    group.add_argument(
        "--device",
        help="cpu, cuda, hip or vulkan, or such as cuda://2,3 (default: what the bundle needs)",
    )
    group.add_argument("--threads", type=positive, metavar="N", help="default: one per core")


def add_prompts(parser: argparse.ArgumentParser, purpose: str, *, several: bool = False) -> None:
    """Fills `args.prompt`: with a list if `several`. Read each with `prompt_of`."""
    group = parser if several else parser.add_mutually_exclusive_group()
    common: dict[str, Any] = {"dest": "prompt", "action": "append" if several else "store"}
    group.add_argument("--prompt", metavar="TEXT", help=purpose, **common)
    group.add_argument(
        "--prompt-file", type=path, metavar="FILE", help="the same, from a file", **common
    )
    group.add_argument(
        "--tokens", type=integers, metavar="N,N", help="the same, as token ids", **common
    )


def prompt_of(argument: Any) -> Any:
    return read_text(argument) if isinstance(argument, Path) else argument
