"""Draws each row's ratio as a bar."""

from pathlib import Path

from matplotlib import pyplot, rc_context


def draw(rows: list[dict], path: Path) -> None:
    models = list(dict.fromkeys(row["model"] for row in rows))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9}):
        figure, plots = pyplot.subplots(
            1, len(models), sharex=True, sharey=True, squeeze=False, figsize=(9, 5), layout="tight"
        )
        for model, plot in zip(models, plots[0], strict=True):
            own = [row for row in reversed(rows) if row["model"] == model]
            labels = [f"{row['work']}, {row['kind']}" for row in own]
            bars = plot.barh(labels, [row["ratio"] for row in own], color="#3b7dd8")
            plot.bar_label(bars, fmt="%.2f", padding=2)
            plot.margins(x=0.15)
            plot.axvline(1, color="grey", linewidth=0.8)
            plot.set(title=model, xlabel="our tokens/s over llama.cpp's")
        figure.savefig(path, metadata={"Date": None, "Creator": None})
