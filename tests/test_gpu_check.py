import signal
import subprocess
import sys
import time

import gpu_check
import pytest
from gpu_check import Check

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the checks are forked")


def results(report):
    table = report.partition("\n## ")[0].splitlines()
    return dict([cell.strip() for cell in line.split("|")[1:3]] for line in table if line.startswith("| "))


def test_the_tiny_mode_passes_every_kind_of_check(tmp_path):
    done = subprocess.run([sys.executable, gpu_check.__file__, "--tiny", "--out", tmp_path], capture_output=True)
    report = (tmp_path / "report.md").read_text("utf-8")
    assert done.returncode == 0, report
    found = results(report)
    assert found.pop("check") == "result" and set(found.values()) == {"passed"}
    kinds = {"bf16", "fp16", "frozen", "fine-tune", "streamed", "resumed", "fast-gpu"}
    assert {name.removeprefix("promatch, ") for name in found} >= kinds
    assert "| conventional" in report and "stopped at step 3" in report


def test_it_goes_on_after_a_failure_and_stops_at_its_deadline(tmp_path, monkeypatch):
    now, started = time.monotonic(), tmp_path / "hangs"
    monkeypatch.setattr(gpu_check, "time", type("Clock", (), {"monotonic": lambda: now + 600 * started.exists()}))
    checks = [
        Check("fails", lambda: 1 / 0),
        Check("works", lambda: print("all | well")),
        Check("hangs", signal.pause),
        Check("waits", print),
    ]
    gpu_check.run(checks, tmp_path, 1, now + 300, done=lambda check: None)
    report = gpu_check.report(checks, tmp_path)
    assert list(results(report).values()) == ["result", "FAILED", "passed", "OUT OF TIME", "not run"]
    assert "1 of 4 checks passed" in report and "ZeroDivisionError" in report and "all / well" in report


def test_a_folder_in_use_is_refused(tmp_path):
    (tmp_path / "report.md").write_text("an earlier one")
    with pytest.raises(SystemExit, match="is not empty"):
        gpu_check.main(["--tiny", "--out", str(tmp_path)])
