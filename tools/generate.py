"""Continue a prompt. A bundle runs compiled, and a source runs in eager torch."""

import argparse

from sharktank_like.runtime.llm import LLM
from sharktank_like.runtime.sampling import Sampling
from sharktank_like.runtime.settings import DEFAULT_NEW_TOKENS, GenerateOptions
from sharktank_like.support.errors import InputError
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, add_switch, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR-or-SOURCE", help=arguments.MODEL_HELP)
    arguments.add_config(parser)
    arguments.add_lora(parser)
    arguments.add_prompts(parser, "the text to continue; repeat it for a batch", several=True)
    add_switch(parser, "--chat", "send the prompt as a user's message, in the model's template")
    arguments.add_generation(parser, str(DEFAULT_NEW_TOKENS))
    arguments.add_speculation(parser)
    arguments.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    if not args.prompt:
        raise InputError("give a prompt, with --prompt, --prompt-file or --tokens")
    prompts = [arguments.prompt_of(prompt) for prompt in args.prompt]
    options = arguments.given(args, GenerateOptions, Sampling)
    model = arguments.with_config(args, args.model)
    llm = LLM(
        model, lora=args.lora, device=args.device, threads=args.threads, speculate=args.speculate
    )
    if len(prompts) == 1 and not args.json:
        for piece in llm.stream(prompts[0], **options):
            print(piece, end="" if isinstance(piece, str) else " ", flush=True)
        print()
        return
    completions = llm.generate(prompts, **options)
    text = "\n".join(f"[{number}] {completion}" for number, completion in enumerate(completions, 1))
    show(args, {"prompts": prompts, "completions": completions}, text)


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
