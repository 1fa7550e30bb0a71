"""Finds the labeled images of a dataset in the directory layout of its archive."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import median

from hfi.common.errors import ImageError
from hfi.inputs import decoding
from hfi.inputs.discovery import find_image_files
from hfi.inputs.formats import has_image_suffix


@dataclass(frozen=True)
class Task:
    """One generator's images, and the real images that they are compared with."""

    name: str
    generated: tuple[str, ...]
    real: tuple[str, ...]


def find_tasks(
    real: Path | None, generated: Sequence[Path], limit: int | None, requires_real: bool = True
) -> list[Task]:
    """Return one task for each directory of images, or each subdirectory (as in Synthbuster).

    GenImage has sibling `ai` and `nature` directories, so each generator has its own real images.
    """
    for directory in filter(None, (real, *generated)):
        if not directory.is_dir():
            raise ValueError(f"--real and --generated must be directories; got {directory}")
    real_directories = [] if real is None else _find_genimage_directories(real, "nature") or [real]
    shared_real_files = _sample_files(real_directories, limit)
    resolved_real_directories = {directory.resolve() for directory in real_directories}
    tasks: list[Task] = []
    for directory in chain.from_iterable(map(_list_generator_directories, generated)):
        if directory.resolve() in resolved_real_directories:
            continue
        ai_directories = _find_genimage_directories(directory, "ai")
        if not (generated_files := _sample_files(ai_directories or [directory], limit)):
            continue
        nature_directories = _find_genimage_directories(directory, "nature")
        is_paired = nature_directories and (
            real is None or nature_directories[0].resolve() in resolved_real_directories
        )
        real_files = _sample_files(nature_directories, limit) if is_paired else shared_real_files
        if requires_real and not real_files:
            raise ValueError(
                f"--real must contain real images to compare with {directory}; got none"
            )
        name = directory.resolve().name
        if any(task.name == name for task in tasks):
            name = str(directory)
        tasks.append(Task(name, generated_files, real_files))
    if not tasks:
        raise ValueError(
            f"--generated must contain image files; got none in {', '.join(map(str, generated))}"
        )
    return tasks


def _list_generator_directories(root: Path) -> list[Path]:
    children = sorted(
        path for path in root.iterdir() if not path.name.startswith((".", "__MACOSX"))
    )
    directories = [child for child in children if child.is_dir()]
    splits = {"ai", "train", "val"} & {directory.name for directory in directories}
    if splits or not directories or any(has_image_suffix(child.name) for child in children):
        return [root]
    if len(directories) == 1 and len(nested := _list_generator_directories(directories[0])) > 1:
        return nested  # skip the archive's top-level directory
    return directories if len(directories) > 1 else [root]


def _find_genimage_directories(root: Path, kind: str) -> list[Path]:
    """Return the `ai` or `nature` directories of the `val` split, or else of every split."""
    matches = [path for depth in range(4) for path in sorted(root.glob("*/" * depth + kind))]
    matches = [
        path
        for path in matches
        if (path.parent / "ai").is_dir() and (path.parent / "nature").is_dir()
    ]
    return [path for path in matches if path.parent.name == "val"] or matches


def _sample_files(directories: Sequence[Path], limit: int | None) -> tuple[str, ...]:
    """Return at most `limit` files, evenly spaced, since file names often sort by subject."""
    files = list(find_image_files(directories))
    file_count = min(limit or len(files), len(files))
    return tuple(files[i * len(files) // file_count] for i in range(file_count))


def find_confounds(classes: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield differences in format or size that could separate two named classes by themselves."""
    first_name, second_name = classes
    (first_format, first_side), (second_format, second_side) = map(
        _get_typical_format_and_side, classes.values()
    )
    if first_format != second_format:
        yield f"{first_name} images are mostly {first_format}, {second_name} images {second_format}"
    if abs(first_side - second_side) > 0.1 * max(first_side, second_side):
        yield (
            f"the median shorter side is {first_side:g} px for {first_name} images, "
            f"{second_side:g} px for {second_name} images"
        )


def _get_typical_format_and_side(files: Sequence[str]) -> tuple[str | None, float]:
    formats, sides = Counter[str | None](), []
    for file in files[:: max(len(files) // 200, 1)]:
        try:
            with decoding.open_image(file) as (image, _):
                formats[image.format] += 1
                sides.append(min(image.size))
        except ImageError:
            continue  # reported when it is scored
    return (formats.most_common(1)[0][0], median(sides)) if sides else (None, 0)
