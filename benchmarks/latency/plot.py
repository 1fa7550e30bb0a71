"""The plot of `hfi-bench`."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure


def plot_latency(
    seconds_by_case: Mapping[str, Mapping[str, float]], machine: str, path: Path
) -> None:
    """Plot the seconds per sample of each implementation."""
    figure = Figure((8, 4 * len(seconds_by_case)), dpi=110, layout="constrained")
    for i, (title, seconds) in enumerate(seconds_by_case.items(), 1):
        axes = figure.add_subplot(len(seconds_by_case), 1, i)
        names = sorted(seconds, key=lambda name: -seconds[name])
        colors = ["tab:blue" if name.startswith("hfi-engine") else "silver" for name in names]
        bars = axes.barh(names, [seconds[name] for name in names], color=colors, log=True)
        axes.bar_label(bars, fmt=lambda value: f"{float(f'{value:.3g}'):g}", padding=3)
        axes.set(title=title, xlabel="seconds per sample (log scale)", xmargin=0.15)
    figure.suptitle(machine, fontsize="medium")
    figure.savefig(path)
