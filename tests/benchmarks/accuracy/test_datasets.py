from pathlib import Path

import pytest

from hfi.benchmarks.accuracy.datasets import find_confounds, find_tasks
from tests.support.images import create_image, encode_image, write_images


def test_find_tasks_reads_genimage_layout(tmp_path):
    for generator in ("ADM/imagenet_ai_0508_adm", "wukong/imagenet_ai_0424_wukong"):
        for part in ("train/ai", "train/nature", "val/ai", "val/nature"):
            write_images(tmp_path / generator / part, 2)
    for real in (None, tmp_path):
        tasks = find_tasks(real, [tmp_path], None)
        assert [task.name for task in tasks] == ["ADM", "wukong"]
        for task in tasks:
            assert [Path(f).parts[-5:-1:3] for f in task.real] == [(task.name, "nature")] * 2
            assert [Path(f).parts[-3:-1] for f in task.generated] == [("val", "ai")] * 2
    assert [len(task.generated) for task in find_tasks(None, [tmp_path / "ADM"], 1)] == [1]


def test_find_tasks_reads_synthbuster_layout_and_confounds_are_reported(tmp_path):
    for generator in ("dalle2", "glide"):
        write_images(tmp_path / "zip/synthbuster" / generator, 2)
    (tmp_path / "zip/synthbuster/prompts.csv").write_text("image,prompt")
    (tmp_path / "raise").mkdir()
    (tmp_path / "raise/r0.TIF").write_bytes(encode_image(create_image(128), "TIFF"))
    for root in ("zip", "zip/synthbuster"):
        tasks = find_tasks(tmp_path / "raise", [tmp_path / root], None)
        assert [(task.name, len(task.generated)) for task in tasks] == [("dalle2", 2), ("glide", 2)]
    classes = {"real": tasks[0].real, "dalle2": tasks[0].generated}
    format_warning, size_warning = find_confounds(classes)
    assert ("mostly TIFF" in format_warning, "128 px" in size_warning) == (True, True)
    with pytest.raises(ValueError, match="--real"):
        find_tasks(None, [tmp_path / "zip"], None)
    tasks = find_tasks(None, [tmp_path / "zip"], None, requires_real=False)
    assert [task.real for task in tasks] == [(), ()]
