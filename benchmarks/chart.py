"""The plot of training speed that the README shows."""

import matplotlib.pyplot as plt
import numpy as np


def draw(times, peers, path):
    """`times[kind, shape][name]` is the seconds of a training step, for "ours" and each peer."""
    kinds = list(dict.fromkeys(kind for kind, _ in times))
    figure, panels = plt.subplots(1, len(kinds), figsize=(11, 3.2), sharey=True, squeeze=False)
    for axes, kind in zip(panels[0], kinds, strict=True):
        rows = {shape: found for (own, shape), found in times.items() if own == kind}
        for i, peer in enumerate(peers):
            ratios = np.array([found[peer] / found["ours"] for found in rows.values()])
            places = np.arange(len(rows)) + 0.27 * (i - 1)
            axes.bar(places, ratios - 1, 0.27, bottom=1, label=f"against {peer}")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=kind, yscale="log", xlabel="Batch × steps, inputs → units")
        axes.set_xticks(range(len(rows)), ["{}×{}\n{}→{}".format(*shape) for shape in rows])
        axes.set_yticks(ticks := [0.5, 1, 2, 4, 8, 16], [f"{tick}×" for tick in ticks])
        axes.minorticks_off()
        axes.tick_params("x", labelsize=8)
    panels[0, 0].set_ylabel("Training speed of keras-rnnbook")
    panels[0, -1].legend(frameon=False)
    figure.savefig(path, bbox_inches="tight", dpi=110)
