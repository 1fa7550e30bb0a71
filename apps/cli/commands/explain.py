"""hfi explain"""

from argparse import Namespace
from pathlib import Path

from hfi import Engine
from hfi.apps import report
from hfi.apps.cli.arguments import get_engine_options
from hfi.apps.cli.output_path import check_output_path
from hfi.apps.cli.terminal import create_progress_bar
from hfi.common.files import write_atomically
from hfi.common.log import log
from hfi.inputs.discovery import find_image_files


def run_command(arguments: Namespace) -> int:
    output_path, files = Path(arguments.output), list(find_image_files(arguments.paths))
    check_output_path(output_path, arguments.overwrite)
    if not files:
        raise ValueError(f"no image files were found in {', '.join(arguments.paths)}")
    sections = []
    with Engine(**get_engine_options(arguments)) as engine, create_progress_bar() as progress_bar:
        for file in progress_bar.track(files, description="explaining"):
            sections.append(section := report.create_section(engine, file, file, arguments.maps))
            if "error" in section:
                log.error("%s: %s", file, section["error"])
            elif section["heatmap_error"]:
                log.warning("%s: the heatmap is omitted (%s)", file, section["heatmap_error"])
        html = report.render_report(engine, sections)
    with write_atomically(output_path) as partial_path:
        partial_path.write_text(html, "utf-8")
    print(f"wrote {output_path}")
    return int(any("error" in section for section in sections))
