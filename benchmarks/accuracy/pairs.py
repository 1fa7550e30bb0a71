"""Selects the pairs of generators that are compared, and the autoencoder for each pair."""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

from hfi.benchmarks.accuracy.datasets import Task
from hfi.common.errors import require_one_of


class Pair(NamedTuple):
    a: Task  # the positive class
    b: Task
    ae: str


def list_all_pairs(tasks: Sequence[Task], labels: Sequence[str]) -> list[Pair]:
    return [Pair(a, b, ae) for a, b in permutations(tasks, 2) for ae in labels]


def list_tracing_pairs(
    specs: Sequence[str], tasks: Sequence[Task], labels: Sequence[str]
) -> list[Pair]:
    """Pair the generator of each `GENERATOR[=AE]` with every other one, under its autoencoder."""
    if specs and len(tasks) < 2:
        raise ValueError(f"--trace requires at least 2 generators; got only {tasks[0].name}")
    tasks_by_name, pairs = {task.name: task for task in tasks}, []
    for spec in specs:
        # Both a directory's name and an autoencoder's path can contain "=".
        names = [name for name in tasks_by_name if f"{spec}=".startswith(f"{name}=")]
        name = max(names, key=len, default=spec.partition("=")[0])
        ae = spec[len(name) + 1 :] or name
        require_one_of("--trace generator", name, tasks_by_name)
        if ae not in labels:
            raise ValueError(
                f"--trace {spec}: autoencoder {ae!r} is not in --ae ({', '.join(labels)}); "
                f"add it to --ae, or select one with --trace {name}=AE"
            )
        pairs += [Pair(tasks_by_name[name], task, ae) for task in tasks if task.name != name]
    return list(dict.fromkeys(pairs))
