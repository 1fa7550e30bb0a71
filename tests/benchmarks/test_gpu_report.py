import io
import sys

from hfi.benchmarks import gpu_report
from tests.support.paths import ROOT


def test_run_step_writes_output_and_exit_code_of_a_failed_command():
    report, code = io.StringIO(), "import os; print(os.environ['HF_HUB_OFFLINE']); os._exit(3)"
    assert gpu_report.run_step("Title", [sys.executable, "-c", code], report) == 3
    assert "\n1\n```\n\nExit code 3 " in report.getvalue()


def test_steps_name_existing_test_files(tmp_path):
    paths = [word for word in gpu_report.list_steps(tmp_path)["Tests"] if word.endswith(".py")]
    assert paths
    assert all((ROOT / path).is_file() for path in paths)
