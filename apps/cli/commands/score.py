"""hfi score"""

from argparse import Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from threading import Thread

from hfi import Engine
from hfi.apps.cli.arguments import get_engine_options
from hfi.apps.cli.outputs import ResultFile, StandardOutput, check_output_options, get_format_name
from hfi.apps.cli.path_list import expand_path_list
from hfi.apps.cli.terminal import create_progress_bar
from hfi.apps.results.entries import count_images, list_local_files, read_entries, require_input
from hfi.apps.results.records import Summary, get_working_directory
from hfi.apps.results.resume import ResumeIndex
from hfi.apps.results.scoring import score_entries
from hfi.common.log import log


def run_command(arguments: Namespace) -> int:
    paths = expand_path_list(arguments.paths)
    if arguments.ray:
        from hfi.apps.cluster.driver import score_on_ray

        return score_on_ray(paths, arguments, get_engine_options(arguments))
    check_output_options(arguments)
    summary, format_name = Summary(), get_format_name(arguments)
    with ExitStack() as stack:
        index = stack.enter_context(closing(ResumeIndex(get_working_directory(), arguments.only)))
        engine = stack.enter_context(Engine(**get_engine_options(arguments)))
        log.info("%s", engine)
        entries = read_entries(
            list_local_files(paths, index, summary.skipped), index, summary.skipped
        )
        if not arguments.resume:  # a resumed run loads its index before it reads an input
            entries = require_input(entries, summary.skipped, arguments.overwrite)
        output: ResultFile | StandardOutput
        if arguments.output:
            check_output_options(arguments)  # again, since engine startup can take minutes
            output = ResultFile(Path(arguments.output), format_name, arguments.only)
            stack.callback(output.close)
            if arguments.resume:
                output.load_stored_rows(index, engine)
                entries = require_input(entries, summary.skipped, must_exist=False)
            else:
                output.clear_rows()
        else:
            output = StandardOutput(format_name, arguments.only)

        progress_bar = stack.enter_context(create_progress_bar())
        task = progress_bar.add_task("scoring", total=None)
        # Another thread counts the inputs, so that scoring starts immediately.
        if not progress_bar.disable and "-" not in arguments.paths:
            Thread(
                target=lambda: progress_bar.update(task, total=count_images(arguments.paths)),
                daemon=True,
            ).start()
        for record in score_entries(engine, entries, index, lambda: progress_bar.advance(task)):
            summary.add_record(record)
            output.write_record(record)
        output.finish_writing(index)
        for record in index.read_kept_records():
            summary.add_record(record)
    summary.log_counts()
    return int(summary.error_count > 0)
