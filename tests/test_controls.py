"""The researcher's tools: SCAN, the table of methods, and PEC-CDC's tables."""

import math
import subprocess
import sys

import compare
import pec_tables
import pytest
import scan
import torch
from runs import ROOT, last, rows, train

import eval_cluster
import promatch


def test_scans_loss_equals_its_equation_2():
    torch.manual_seed(0)
    a, b = torch.randn(2, 7, 3)
    p, q = a.softmax(1).tolist(), b.softmax(1).tolist()
    agreement = sum(-math.log(sum(x * y for x, y in zip(*pair, strict=True))) for pair in zip(p, q, strict=True)) / 7
    mean = [sum(column) / 7 for column in zip(*p, strict=True)]
    assert scan.scan_loss(a, b, 5).item() == pytest.approx(agreement + 5 * sum(m * math.log(m) for m in mean), rel=1e-5)


def test_self_labelling_weighs_each_cluster_the_same_and_skips_doubtful_images():
    plain = torch.tensor([[9.0, 0], [9, 0], [0, 9], [0.1, 0]])
    strong = torch.tensor([[0.5, 0.5], [0.25, 0.75], [0.9, 0.1], [0.01, 0.99]]).log()
    expected = (-(math.log(0.5) + math.log(0.25)) / 2 - math.log(0.1)) / 2
    assert scan.self_label_loss(plain, strong, 0.99).item() == pytest.approx(expected)
    assert scan.self_label_loss(0 * plain, strong, 0.99) == 0


def test_scan_leaves_a_run_that_can_be_scored(bars, tmp_path, capsys):
    flags = "--encoder cnn-6-4 --steps 8 --batch 16 --self-label-share 0.5 --device cpu"
    scan.main([*flags.split(), "--dataset", str(bars), "--out", str(tmp_path)])
    assert [row["step"] for row in rows(tmp_path / "metrics.csv")] == ["2", "4", "6", "8"]
    eval_cluster.main([str(tmp_path)])
    assert f"acc {last(tmp_path, 'acc'):.6f}" in capsys.readouterr().out


def test_the_tables_last_row_is_the_fast_preset():
    flags = [*compare.COMMON.split(), *compare.METHODS["ours"].split()[1:], "--steps", "5600", "--device", "cpu"]
    preset = promatch.fitted_to(25, promatch.parse_args("--preset fast --device cpu".split()))
    assert vars(promatch.parse_args(flags)) | {"typed": {}} == vars(preset) | {"typed": {}}


def test_the_table_gives_every_method_the_same_labels_and_refuses_to_mix_flags(bars, tmp_path, monkeypatch, capsys):
    def in_this_process(command, **_):
        __import__(command[1].stem).main(command[2:])
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", in_this_process)
    flags = [*f"--dataset {bars} --n-labels 6 --encoder cnn-6-2 --steps 1 --seeds 3 --device cpu".split(), "--out"]
    compare.main([*flags, str(tmp_path)])
    table = capsys.readouterr().out
    splits = [path.read_bytes() for path in tmp_path.glob("*/split.csv")]
    assert len(splits) == len(compare.METHODS) and len(set(splits)) == 1
    assert f"| FlexMatch | {100 * last(tmp_path / 'flexmatch-3', 'test_acc'):.1f} |" in table
    compare.main([*flags, str(tmp_path)])
    assert table.endswith(capsys.readouterr().out)
    with pytest.raises(SystemExit, match="other flags"):
        compare.main([*flags, str(tmp_path), "--n-labels", "9"])


def test_table_9_has_the_scores_of_eval_cluster(blobs, bars, tmp_path, capsys):
    run = train("pec_cdc", blobs, tmp_path / "start", "--epochs", 0)
    eval_cluster.main([str(run)])
    scores = {line.split()[0]: line.split()[-1] for line in capsys.readouterr().out.splitlines()}
    pec_tables.main(["compactness", str(run)])
    *_, head, students = capsys.readouterr().out.splitlines()
    assert head == f"| start | head | {float(scores['silhouette']):.4f} | {float(scores['davies_bouldin']):.4f} |"
    assert students.startswith("| start | students | 0.")
    with pytest.raises(SystemExit, match="no teacher and students"):
        pec_tables.main(["compactness", str(train("promatch", bars, tmp_path / "labels", "--steps", 1))])


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark's workers need Linux")
def test_table_6_counts_resnet_18():
    flags = "cost --batch 2 --seconds 0 --device cpu"
    said = subprocess.check_output([sys.executable, ROOT / "tools/pec_tables.py", *flags.split()], text=True)
    assert "| of them, encoder | 11.17 M |" in said and "for an image | 555.4 M |" in said and " GB |" in said
