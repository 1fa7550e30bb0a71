"""The plots of `hfi eval`. A generator has the same color in all of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import (
    average_precision_score,
    precision_recall_curve,
    roc_auc_score,
    roc_curve,
)

from hfi.benchmarks.accuracy.conditions import Condition
from hfi.benchmarks.accuracy.datasets import Task
from hfi.benchmarks.accuracy.evaluation import Rows, add_pooled_task, get_scores
from hfi.benchmarks.accuracy.metrics import create_labeled_scores
from hfi.result import Row

PLOT_NAMES = ("histograms", "roc", "precision-recall", "robustness")
_REAL_IMAGE_COLOR = "0.45"


class Plotter:
    def __init__(self, tasks: Sequence[Task], rows: Rows, output_directory: Path) -> None:
        self._tasks, self._pooled_task = tasks, add_pooled_task(tasks)[-1]
        self._output_directory = output_directory
        self._clean_rows = {
            variant.label: rows_by_file
            for (condition, variant), rows_by_file in rows.items()
            if condition == Condition()
        }
        palette = colormaps["tab10" if len(tasks) <= 10 else "tab20"]
        self._colors = {task.name: palette(i % palette.N) for i, task in enumerate(tasks)}

    def draw_plots(self, detection: Sequence[Mapping[str, Any]]) -> None:
        self._plot_histograms()
        self._plot_roc()
        self._plot_precision_recall()
        ensemble = [result for result in detection if result["ae"] == detection[-1]["ae"]]
        self._plot_robustness(
            [result for result in ensemble if result["generator"] in self._colors]
        )

    def _iterate_variant_panels(self, name: str) -> Iterator[tuple[Axes, Mapping[str, Row]]]:
        """Yield a titled panel for each variant, then save the figure."""
        figure, panels = _create_panels(len(self._clean_rows), min(len(self._clean_rows), 3))
        for axes, (variant, rows) in zip(panels, self._clean_rows.items(), strict=True):
            groups = self._pooled_task.generated, self._pooled_task.real
            generated, real = (len(get_scores(rows, files)) for files in groups)
            axes.set_title(f"{variant}, clean:\n{generated} generated, {real} real", size=10)
            yield axes, rows
            _add_legend(axes)
        self._save_figure(figure, name)

    def _iterate_curves(self, rows: Mapping[str, Row]) -> Iterator[tuple[str, Any, Any, Any]]:
        for task in self._tasks:
            generated, real = get_scores(rows, task.generated), get_scores(rows, task.real)
            if generated and real:
                name = f"{task.name} (n = {len(generated)})"
                yield name, self._colors[task.name], *create_labeled_scores(generated, real)

    def _plot_histograms(self) -> None:
        for axes, rows in self._iterate_variant_panels("histograms"):
            real = get_scores(rows, self._pooled_task.real)
            bins = np.histogram_bin_edges(real + get_scores(rows, self._pooled_task.generated), 30)
            label = f"real (n = {len(real)})"
            axes.hist(real, bins.tolist(), color=_REAL_IMAGE_COLOR, alpha=0.4, label=label)
            for name, color, labels, scores in self._iterate_curves(rows):
                counts = np.histogram(-scores[labels == 1], bins)[0]
                axes.stairs(counts, bins, color=color, lw=1.5, label=name)
            axes.locator_params(nbins=5)
            axes.set(xlabel="score (low means generated)", ylabel="images")

    def _plot_roc(self) -> None:
        for axes, rows in self._iterate_variant_panels("roc"):
            # The log axis cannot show a rate of 0, so it is drawn at `min_fpr`.
            min_fpr = 0.5 / max(len(task.real) for task in self._tasks)
            for name, color, labels, scores in self._iterate_curves(rows):
                fpr, tpr, _ = roc_curve(labels, scores)
                label = f"{name}, AUROC {roc_auc_score(labels, scores):.3f}"
                axes.plot(fpr.clip(min_fpr), tpr, color=color, label=label)
            chance = np.geomspace(min_fpr, 1)
            axes.plot(chance, chance, "--", color=_REAL_IMAGE_COLOR, lw=1, label="chance")
            axes.set(xscale="log", xlim=(min_fpr, 1), ylim=(0, 1.02))
            axes.set(xlabel="false positive rate", ylabel="detection rate")

    def _plot_precision_recall(self) -> None:
        for axes, rows in self._iterate_variant_panels("precision-recall"):
            for name, color, labels, scores in self._iterate_curves(rows):
                precision, recall, _ = precision_recall_curve(labels, scores)
                label = f"{name}, AUPR {average_precision_score(labels, scores):.3f}"
                axes.step(recall, precision, where="post", color=color, label=label)
            axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))

    def _plot_robustness(self, results: Sequence[Mapping[str, Any]]) -> None:
        """Plot AUROC by corruption level, with a row per variant and a line per generator."""
        kinds = list(dict.fromkeys(r["condition"].split()[0] for r in results))[1:]
        if not kinds:
            return
        figure, panels = _create_panels(len(self._clean_rows) * len(kinds), len(kinds))
        for axes, (variant, kind) in zip(panels, product(self._clean_rows, kinds), strict=True):
            kind_results = [r for r in results if r["condition"].split()[0] in ("clean", kind)]
            for generator, color in self._colors.items():
                generator_results = [
                    r for r in kind_results if (r["label"], r["generator"]) == (variant, generator)
                ]
                if generator_results:
                    value, low, high = np.array([r["auroc"] for r in generator_results]).T
                    levels = [r["condition"].split()[-1] for r in generator_results]
                    label = f"{generator} (n = {generator_results[0]['positives']})"
                    axes.plot(levels, value, marker="o", color=color, label=label)
                    axes.fill_between(levels, low, high, color=color, alpha=0.1, lw=0)
            axes.axhline(0.5, ls="--", color=_REAL_IMAGE_COLOR, lw=1, label="chance")
            real_count = len(get_scores(self._clean_rows[variant], self._pooled_task.real))
            axes.set_title(f"{variant}, {kind}:\nagainst {real_count} real images", size=10)
            axes.set(xlabel=Condition.UNITS[kind], ylabel="AUROC, with its 95% interval")
            _add_legend(axes)
        self._save_figure(figure, "robustness")

    def _save_figure(self, figure: Figure, name: str) -> None:
        figure.savefig(self._output_directory / f"{name}.png", dpi=200)
        figure.savefig(self._output_directory / f"{name}.pdf")


def remove_plots(output_directory: Path) -> None:
    for name, suffix in product(PLOT_NAMES, (".png", ".pdf")):
        (output_directory / name).with_suffix(suffix).unlink(missing_ok=True)


def _create_panels(count: int, columns: int) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / columns)
    figure = Figure((4.6 * columns, 3.6 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _add_legend(axes: Axes) -> None:
    # Pass the handles explicitly: matplotlib would omit a label that starts with "_".
    handles = [
        handle
        for handle in (*axes.patches, *axes.lines)
        if not str(handle.get_label()).startswith(("_child", "_nolegend"))
    ]
    names = [str(handle.get_label()) for handle in handles]
    for text in axes.legend(handles, names, fontsize=8).get_texts():
        text.set_parse_math(False)  # a directory name can contain "$"
