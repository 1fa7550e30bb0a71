"""hfi calibrate"""

from argparse import Namespace
from pathlib import Path

from hfi import Engine
from hfi.apps.cli.arguments import get_engine_options
from hfi.apps.cli.output_path import check_output_path
from hfi.apps.cli.terminal import create_progress_bar
from hfi.common.log import log
from hfi.config import require_calibration_size
from hfi.inputs.discovery import find_image_files


def run_command(arguments: Namespace) -> int:
    output_path, fpr = Path(arguments.output), arguments.fpr
    check_output_path(output_path, arguments.overwrite)
    files = list(dict.fromkeys(find_image_files(arguments.paths)))
    require_calibration_size(len(files), fpr, "were found")
    # Distances are cached beside the output (unless it is a device), so that a second run resumes.
    options, cache_path = get_engine_options(arguments), None
    if not arguments.cache and (output_path.is_file() or not output_path.exists()):
        options["cache"] = cache_path = output_path.with_name(f"{output_path.name}.sqlite")
    remaining_paths, failed_paths = iter(files), []
    with Engine(**options) as engine, create_progress_bar() as progress_bar:
        task = progress_bar.add_task("calibrating", total=len(files))

        def record_progress(error: str | None) -> None:
            path = next(remaining_paths)
            progress_bar.advance(task)
            if error:
                log.error("%s was skipped: %s", path, error)
                failed_paths.append(path)

        calibration = engine.calibrate(files, fpr=fpr, on_image=record_progress)
    calibration.save(output_path)
    if cache_path:
        cache_path.unlink()
    print(
        f"wrote {output_path}: fpr={fpr:g}, from {calibration.photographs} of {len(files)} images"
    )
    return int(bool(failed_paths))
