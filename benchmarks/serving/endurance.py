"""Many clients on few pages, of whom some hang up. Each answer is compared with `LLM`'s."""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import sharktank_like as stl
from benchmarks.serving.clients import OURS, started

CLIENTS, PAGES, DISTINCT = 64, 16, 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    llm, chance = stl.LLM(args.bundle), random.Random(0)

    def tokens(most: int) -> list[int]:
        return [chance.randrange(2, 300) for _ in range(chance.randint(1, most))]

    prefixes = [tokens(80) for _ in range(4)]
    cases = [(chance.choice(prefixes) + tokens(40), chance.randint(1, 24)) for _ in range(DISTINCT)]
    expected = [llm.generate(p, max_new_tokens=n, ignore_eos=True, details=True) for p, n in cases]
    plan = [(chance.randrange(DISTINCT), n % 10 == 0) for n in range(args.requests)]
    with started(*OURS, args.bundle, "--pages", PAGES) as server:

        def is_right(number: int, hangs_up: bool) -> bool:
            if not hangs_up:
                return server.text(*cases[number]) == expected[number].text
            with closing(server.events(cases[number][0], 40)) as events:
                return bool(next(events))

        wrong, memory = 0, []
        with ThreadPoolExecutor(CLIENTS) as threads:
            for done, right in enumerate(threads.map(is_right, *zip(*plan, strict=True)), 1):
                wrong += not right
                if done % (len(plan) // 5) == 0:
                    memory.append(round(server.metric("resident_memory_bytes") / 2**20, 1))
        time.sleep(1)
        print(f"wrong: {wrong} of {len(plan)}; MiB after each fifth: {memory}")
        for name in ("responses_total", "preemptions_total", "cached_tokens_total", "used_pages"):
            print(f"{name}: {server.metric(name):.0f}")


if __name__ == "__main__":
    main()
