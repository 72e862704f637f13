import sys

import psutil

from tests.gpu.check import run_parts
from tests.support.cluster import wait_until


def test_it_goes_on_past_a_failure_and_reports_each_command():
    report = []
    parts = {"first": ["-c 'print(6 * 7); exit(1)'", "-c pass"], "second": ["-c pass"]}
    assert not run_parts(parts, 600, report.append)
    assert [each.partition(" (")[0] for each in report] == [
        "## first: FAILED",
        "## first: passed",
        "## second: passed",
    ]
    assert "\n42\n" in report[0]


def test_a_part_that_hangs_is_ended():
    report = []
    assert not run_parts({"hangs": ["-c 'import signal; signal.pause()'"]}, 0.1, report.append)
    assert "its time ran out" in report[0]


def test_no_process_is_left_to_hold_the_gpu():
    report, child = [], f"['{sys.executable}', '-c', 'import signal; signal.pause()']"
    leaves_one = f'-c "import subprocess; print(subprocess.Popen({child}).pid)"'
    assert run_parts({"part": [leaves_one]}, 600, report.append)
    pid = int(report[0].splitlines()[-2])
    wait_until(
        lambda: pid not in [p.pid for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"]]
    )
