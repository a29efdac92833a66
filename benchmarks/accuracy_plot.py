"""Draws KL divergence against size, from what `accuracy` and `peer_accuracy` recorded."""

import argparse
import json
from pathlib import Path

from matplotlib import figure, rc_context, ticker

STYLES = {
    "no calibration": {"color": "#8fb3d9", "marker": "o"},
    "calibrated": {"color": "#1f5fa8", "marker": "o"},
    "--tune": {"color": "#0a7d3b", "marker": "D"},
    "llama.cpp, with an importance matrix": {"color": "#d9772b", "marker": "s"},
}
LINE_HEIGHT = 1.14
"""Of a label, as a factor on the logarithmic axis."""


def kind_of(row: dict) -> str:
    plain, calibrated, tuned, peer = STYLES
    if row.get("is_peer"):
        return peer
    return tuned if row["name"].endswith("tuned") else calibrated if row["calibrated"] else plain


def side_of(row: dict) -> int:
    """Labels of calibrated schemes go to the left, so that the crowd at 4 bits has room."""
    return -1 if row.get("calibrated") else 1


def label_heights(rows: list[dict]) -> dict[str, float]:
    """From the bottom up, each label moves clear of those beside it."""
    heights: dict[str, float] = {}
    for row in sorted(rows, key=lambda row: row["kl"]):
        beside = (other for other in rows if side_of(other) == side_of(row))
        near = [other["name"] for other in beside if abs(other["bits"] - row["bits"]) < 0.65]
        below = [heights[name] * LINE_HEIGHT for name in near if name in heights]
        heights[row["name"]] = max([row["kl"], *below])
    return heights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path)
    parser.add_argument("-o", "--output", default="docs/accuracy.svg")
    args = parser.parse_args()

    latest = {row["name"]: row for row in map(json.loads, args.record.read_text().splitlines())}
    rows = [row for row in latest.values() if row["kl"] > 0]
    picture = figure.Figure((9, 7.5), layout="constrained")
    axes, heights = picture.subplots(), label_heights(rows)
    for kind, style in STYLES.items():
        own = [row for row in rows if kind_of(row) == kind]
        axes.scatter(
            [r["bits"] for r in own], [r["kl"] for r in own], 22, label=kind, zorder=3, **style
        )
        for row in own:
            axes.annotate(
                row["name"].removesuffix("-tuned"),
                (row["bits"], row["kl"]),
                (row["bits"] + 0.2 * side_of(row), heights[row["name"]]),
                arrowprops={
                    "arrowstyle": "-",
                    "color": "#bbbbbb",
                    "linewidth": 0.5,
                    "relpos": (int(side_of(row) < 0), 0.5),
                },
                color=style["color"] if kind != "no calibration" else "#4a7099",
                fontsize=7.5,
                horizontalalignment="left" if side_of(row) > 0 else "right",
                verticalalignment="center",
            )
    axes.set(xlabel="Bits a weight in the blocks, scales included", yscale="log", xlim=(3, 9.5))
    axes.set(ylabel="KL divergence from the float model, nats", title="SmolLM2-135M on WikiText-2")
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.grid(alpha=0.25)
    axes.legend(loc="upper right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "accuracy"}):
        picture.savefig(args.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
