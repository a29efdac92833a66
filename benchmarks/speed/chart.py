"""Draws each row's ratios to the peers as bars."""

from pathlib import Path

from matplotlib import pyplot, rc_context

PEERS = {"llama.cpp": ("ratio", 0.2, "#3b7dd8"), "ik_llama.cpp": ("over_ik", -0.2, "#e8a33d")}


def draw(rows: list[dict], path: Path) -> None:
    models = list(dict.fromkeys(row["model"] for row in rows))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9}):
        figure, plots = pyplot.subplots(
            1, len(models), sharex=True, sharey=True, squeeze=False, figsize=(9, 7), layout="tight"
        )
        for model, plot in zip(models, plots[0], strict=True):
            own = [row for row in reversed(rows) if row["model"] == model]
            labels = [f"{row['work']}, {row['kind']}" for row in own]
            for peer, (key, shift, color) in PEERS.items():
                ratios = {n + shift: float(row[key]) for n, row in enumerate(own) if row[key]}
                bars = plot.barh(list(ratios), ratios.values(), 0.4, color=color, label=peer)
                plot.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
            plot.set_yticks(range(len(own)), labels)
            plot.margins(x=0.15, y=0.01)
            plot.axvline(1, color="grey", linewidth=0.8)
            plot.set(title=model, xlabel="our tokens/s over the peer's")
        plots[0, -1].legend(loc="upper right")
        figure.savefig(path, metadata={"Date": None, "Creator": None})
