"""What tensor parallelism costs on CPU devices that share the same cores."""

import argparse
import statistics
import tempfile
from pathlib import Path

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_bundle
from sharktank_like.runtime.speed import measure_speed


def archive_bytes(bundle: Bundle) -> int:
    return sum((bundle.folder / d.archive).stat().st_size for d in bundle.manifest.devices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="keeps the bundles for another run")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        bundles = {}
        for size in (1, *args.sizes):
            folder = Path(args.folder or scratch, str(size))
            stl.build(args.model, folder, tensor_parallelism_size=size)
            bundles[size] = Bundle(folder)
        engines = {n: open_bundle(b, Placement(threads=args.threads)) for n, b in bundles.items()}
        rounds = [
            {n: measure_speed(e, 32, 32, 1, 1).decode_tokens_per_second for n, e in engines.items()}
            for _ in range(args.rounds)
        ]
        print("| Devices | Archives | Decode, tokens/s | Against one device |\n|---|---|---|---|")
        for size, bundle in bundles.items():
            growth = archive_bytes(bundle) / archive_bytes(bundles[1])
            speed = statistics.median(speeds[size] for speeds in rounds)
            ratio = statistics.median(speeds[size] / speeds[1] for speeds in rounds)
            print(f"| {size} | {growth:.3f} | {speed:.0f} | {ratio:.3f} |")


if __name__ == "__main__":
    main()
