import pytest

from hfi.benchmarks.accuracy.datasets import Task
from hfi.benchmarks.accuracy.pairs import list_tracing_pairs

TASKS = [Task(name, (), ()) for name in ("sd2", "cfg", "cfg=7")]
LABELS = ["sd2", "vae/step=9"]


@pytest.mark.parametrize(
    ("spec", "name", "ae"),
    [
        ("sd2", "sd2", "sd2"),
        ("cfg=sd2", "cfg", "sd2"),
        ("cfg=7=vae/step=9", "cfg=7", "vae/step=9"),
    ],
)
def test_traced_generator_is_paired_with_each_other_one(spec, name, ae):
    pairs = list_tracing_pairs([spec, spec], TASKS, LABELS)
    expected = [(name, task.name, ae) for task in TASKS if task.name != name]
    assert [(pair.a.name, pair.b.name, pair.ae) for pair in pairs] == expected


@pytest.mark.parametrize(
    ("spec", "task_count", "message"),
    [
        ("sd3=sd2", 3, "must be one of sd2, cfg, cfg=7; got 'sd3'"),
        ("cfg", 3, "autoencoder 'cfg' is not in --ae .* --trace cfg=AE"),
        ("sd2", 1, "at least 2 generators"),
    ],
)
def test_invalid_spec_is_rejected(spec, task_count, message):
    with pytest.raises(ValueError, match=message):
        list_tracing_pairs([spec], TASKS[:task_count], LABELS)
