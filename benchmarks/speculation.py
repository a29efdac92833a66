"""Decode with `--speculate` over decode without, and the time that a token spends on the host."""

import argparse
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any
from unittest import mock

import sharktank_like as stl
from sharktank_like.runtime.session import Program

NEW_TOKENS = 128
_PASSAGE = (
    "The ferry left the harbour at dawn with forty passengers, two cars and a crate of oranges. "
    "By noon a thick fog had closed in, and the captain slowed to walking pace, sounding his horn "
    "every minute. A retired teacher began to tell the children about the old lighthouse, whose "
    "keeper had once rowed six miles through a storm to fetch a doctor. When the fog lifted late "
    "in the afternoon, the island lay straight ahead, much closer than anyone had guessed, and "
    "half the village was waiting on the pier with lanterns, blankets and a large pot of soup. "
    "Nobody went home before midnight, and the oranges were never seen again."
)
WORK = {
    "Repeating the prompt": (f"{_PASSAGE}\n\nThe same text again:\n\nThe ferry left", False),
    "Free text": ("Explain how a river shapes the land around it.", True),
}


def decode_seconds(llm: stl.LLM, prompt: str, chat: bool) -> tuple[float, Any]:
    """For a token, without the prompt's time."""
    times = [time.perf_counter()]
    for count in (1, 1 + NEW_TOKENS):
        result = llm.generate(
            prompt, chat=chat, max_new_tokens=count, ignore_eos=True, details=True
        )
        times.append(time.perf_counter())
    return (times[2] - 2 * times[1] + times[0]) / NEW_TOKENS, result


def host_seconds(llm: stl.LLM) -> float:
    """For a token, from the end of one queue of steps until the next one is set going."""
    queue, moments = Program.queue, []

    @contextmanager
    def timed_queue(program: Program) -> Iterator[Any]:
        with queue(program) as add:
            calls = []
            yield lambda name, views: calls.append(name) or add(name, views)
            started = time.perf_counter()
        moments.append((started, time.perf_counter(), len(calls) // 2))

    with mock.patch.object(Program, "queue", timed_queue):
        llm.generate([1], max_new_tokens=NEW_TOKENS, ignore_eos=True)
    pairs = itertools.pairwise(moments)
    return median((start - end) / steps for (_, end, _), (start, _, steps) in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", help="for a CPU, from the default `build`")
    parser.add_argument("--speculate", default="ngram")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    plain, drafting = stl.LLM(args.bundle), stl.LLM(args.bundle, speculate=args.speculate)
    print("| Work | Plain, tokens/s | With drafts, over that | Drafted | Right |")
    for name, work in WORK.items():
        rounds = [
            (*decode_seconds(plain, *work), *decode_seconds(drafting, *work))
            for _ in range(args.rounds)
        ]
        _, expected, _, got = rounds[0]
        assert got.tokens == expected.tokens
        speed, ratio = median(1 / r[0] for r in rounds), median(r[0] / r[2] for r in rounds)
        print(
            f"| {name} | {speed:.0f} | {ratio:.2f} | {got.drafted_tokens} | {got.accepted_tokens} |"
        )
    print(f"On the host: {1000 * median(host_seconds(plain) for _ in range(3)):.2f} ms a token")


if __name__ == "__main__":
    main()
