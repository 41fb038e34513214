"""The `fewlabels` command itself, `sort` and `summary`."""

import csv
import re
import shlex
import statistics
import subprocess
import sys

import numpy as np
import pytest
from browser import write_photos
from PIL import Image
from runs import ROOT, last, rows, train

from fewlabels.__main__ import main, make_parser
from fewlabels.reading.sources import load


@pytest.mark.parametrize(
    ("words", "status"), [("--help", 0), ("pick --help", 0), ("", 2), ("pick x -n 0 --out y", 2), ("sort x", 2)]
)
def test_help_and_bad_flags_need_no_torch(words, status):
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('fewlabels', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", program, *words.split()], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == status
    assert re.fullmatch(r"error: .*\n", done.stderr) if status else "usage: fewlabels" in done.stdout


def test_every_command_in_the_docs_parses():
    text = "\n".join(path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    commands = re.findall(r"^(?:python -m )?fewlabels (\w+ [^#\n]*)", text, re.MULTILINE)
    parsed = {make_parser().parse_args(shlex.split(command)).command for command in commands}
    assert parsed == {"pick", "audit", "sort", "export", "summary"}


def answers(tmp_path, file, header, table):
    """A folder of answers for photos with these names."""
    write_photos(tmp_path / "photos", [row[0] for row in table])
    (tmp_path / "run").mkdir()
    with open(tmp_path / "run" / file, "w", newline="", encoding="utf-8") as opened:
        csv.writer(opened).writerows([header.split(), *table])
    return ["sort", str(tmp_path / "run"), "--dataset", str(tmp_path / "photos"), "--out", str(tmp_path / "out")]


def state(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_ctime_ns, path.stat().st_nlink) for path in files}


def sorted_files(folder):
    return {row["image"]: row["file"] for row in rows(folder / "sorted.csv")}


def test_sort_copies_by_label_and_leaves_the_photos_alone(tmp_path):
    table = [
        ("a/1.png", "cat", 0.9, "", 0, "cat/1.png"),
        ("b/1.png", "cat", 0.8, "", 0, "cat/1-2.png"),
        ("2.png", "cat", 0.7, "", 0, "unsure/cat/2.png"),
        ("3.png", "dog", 0.5, "cat", 0, "cat/3.png"),
        ("4.png", "dog", 0.9, "cat", 1, "unsure/cat/4.png"),
        ("5.png", "../up", 1, "", 0, "_._up/5.png"),
        ("6.png", "Unsure", 1, "", 0, "Unsure-2/6.png"),
        ("7.png", "Dog", 1, "", 0, "Dog/7.png"),
        ("8.png", "dog", 1, "", 0, "dog-2/8.png"),
        ("9.png", "NUL", 1, "", 0, "_NUL/9.png"),
    ]
    words = answers(tmp_path, "predictions.csv", "image label confidence given suspect", [row[:5] for row in table])
    before = state(tmp_path / "photos")
    main(words)
    assert sorted_files(tmp_path / "out") == {row[0]: row[5] for row in table}
    for image, *_, file in table:
        assert (tmp_path / "out" / file).read_bytes() == before[tmp_path / "photos" / image][0]
    assert state(tmp_path / "photos") == before and (tmp_path / "out" / ".fewlabels").exists()
    for out in ("out", "photos"):
        with pytest.raises(SystemExit, match="not an empty folder"):
            main([*words[:-1], str(tmp_path / out)])


def test_sort_links_clusters_by_their_names(tmp_path):
    words = answers(tmp_path, "assignments.csv", "image cluster confidence", [(f"{i}.png", i, 0.6) for i in range(3)])
    (tmp_path / "run" / "cluster-names.csv").write_text("cluster,label\n0,cat\n1,\n2,cat\n")
    main([*words, "--link", "--min-confidence", "0"])
    assert list(sorted_files(tmp_path / "out").values()) == ["cat/0.png", "cluster-1/1.png", "cat/2.png"]
    assert (tmp_path / "out" / "cat" / "2.png").readlink() == (tmp_path / "photos" / "2.png").resolve()


@pytest.mark.parametrize(("confidence", "complaint"), [(1, r"no image '1\.png'"), ("x", "not a number")])
def test_sort_writes_nothing_from_answers_that_do_not_fit(confidence, complaint, tmp_path):
    table = [("0.png", "a", confidence), ("1.png", "a", 1)]
    words = answers(tmp_path, "predictions.csv", "image label confidence", table)
    (tmp_path / "photos" / "1.png").unlink()
    with pytest.raises(SystemExit, match=complaint):
        main(words)
    assert not (tmp_path / "out").exists()


def test_sort_draws_an_arrays_images_and_refuses_a_table(bars, blobs, tmp_path):
    main(["sort", str(train("promatch", bars, tmp_path / "run")), "--out", str(tmp_path / "out")])
    files = sorted_files(tmp_path / "out")
    assert len(set(files.values())) == 180
    assert np.array_equal(Image.open(tmp_path / "out" / files["train/7"]), load(str(bars)).all.x[7, 0])
    with pytest.raises(SystemExit, match="table of embeddings"):
        main(["sort", str(train("promatch", blobs, tmp_path / "table")), "--out", str(tmp_path / "none")])


def test_summary_groups_seeds_and_names_what_differs(blobs, tmp_path, capsys):
    seeds = [train("promatch", blobs, tmp_path / f"seed{seed}", "--seed", seed) for seed in range(3)]
    other, unfinished = (train("promatch", blobs, tmp_path / name, "--tau", 0.5) for name in ("other", "unfinished"))
    (unfinished / "features.npz").unlink()
    capsys.readouterr()
    main(["summary", *map(str, [*seeds, other, unfinished, seeds[0]])])
    said = capsys.readouterr().out
    headings = [line for line in said.splitlines() if line.startswith("promatch")]
    assert re.fullmatch(r"promatch, tau [\d.]+: 3 runs, seeds 0 1 2", headings[0])
    assert headings[1:] == ["promatch, tau 0.5: 1 run, seed 0"] and f"leaving out {unfinished}" in said
    losses = [last(run, "loss") for run in seeds]
    assert re.search(rf"  loss +{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}\n", said)
