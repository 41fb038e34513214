import argparse
import re
import subprocess
import sys

import benchmark
import pytest
from bench.common import Row, Time
from runs import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark forks, and reads /proc")


def cells(report):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines() if line.startswith("| ")]


def test_the_report_has_a_header_and_a_table_for_each_section():
    flags = ["steps", "metrics", "--quick", "--device", "cpu", "--workers", "1", "--only", "ProMatch, digits|^nmi, 1"]
    flags += ["--before", str(ROOT), "--precision", "fp32"]
    done = subprocess.run([sys.executable, benchmark.__file__, *flags], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(
        r"\d+ cores; our encoders in float32; \d+ torch threads, 1 DataLoader workers\. Python .*torch \d", done.stdout
    )
    assert re.findall(r"^## (.*)", done.stdout, re.MULTILINE) == ["steps", "metrics"]
    rows = cells(done.stdout)
    against = dict.fromkeys(row[2].partition(",")[0] for row in rows)  # a recipe may come in two precisions
    assert list(against) == ["against", "floor", "conventional", "before", "scikit-learn"]
    for _, ours, _, other, ratio in (row for row in rows if row[0] != "case"):
        assert re.match(r"[\d.,]+ m?s", ours) and re.match(r"[\d.,]+ m?s", other)
        assert re.fullmatch(r"[\d.]+×|1/[\d.]+", ratio)
    assert "GB" in rows[-1][1]


def test_ratios_failures_and_missing_peers_each_get_a_line(capsys):
    def broken():
        raise RuntimeError("two\nlines | here")

    assert not benchmark.report(Row("a", lambda: Time(2), "peer", broken))
    assert benchmark.report(Row("b", lambda: Time(2), "peer", broken, needs="no_such_peer"))
    assert benchmark.report(Row("c", lambda: Time(2), "peer", lambda: {"slow": Time(6), "fast": Time(0.5)}))
    assert cells(capsys.readouterr().out) == [
        ["a", "2.00 s", "peer", "failed: two lines / here", ""],
        ["b", "2.00 s", "peer", "skipped: not installed", ""],
        ["c", "2.00 s", "peer, slow", "6.00 s", "3.00×"],
        ["c", "2.00 s", "peer, fast", "500 ms", "1/4.00"],
    ]


@pytest.mark.parametrize(("flags", "cause"), [("stepz", "no section stepz"), ("--before nowhere", "not a checkout")])
def test_a_bad_flag_is_refused(flags, cause, monkeypatch):
    monkeypatch.setattr(benchmark, "options", argparse.Namespace())
    with pytest.raises(SystemExit, match=cause):
        benchmark.main(flags.split())
