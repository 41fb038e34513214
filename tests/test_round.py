"""`pick`, and the whole round: from a folder with no labels to an exported model."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from browser import chromium, save, type_label, visit, write_photos
from runs import rows

import promatch
from fewlabels import tasks
from fewlabels.__main__ import main, make_parser
from fewlabels.commands import pick
from fewlabels.flags import Parser
from fewlabels.reading.sources import load

TINY = ["--encoder", "cnn-6-4", "--weights", "none", "--device", "cpu"]


def label_all(tab, truth, n):
    """Label the selected image n times, as a person who knows the truth would."""
    for _ in range(n):
        type_label(tab, truth[tab.get_attribute(".tile[aria-selected=true]", "title")])
    save(tab, Path())
    return shlex.split(tab.text_content("#command"))


def test_the_round(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    truth = write_photos(Path("my photos"), [f"{i}.png" for i in range(60)])
    with chromium() as profile:
        main(["pick", "my photos", "-n", "6", "--out", "my photos/picks", *TINY])
        command = label_all(visit(profile, Path("my photos/picks")), truth, 6)
        assert command[:3] == ["python", "-m", "promatch"]
        promatch.main([*command[3:], "--preset", "frozen", "--steps", "60", "--out", "run", "--device", "cpu"])
        assert {row["image"]: row["label"] for row in rows("run/predictions.csv")} == truth
        assert visit(profile, Path("run")).inner_text("#progress") == "6 of 60 images labelled"

        main(["audit", "run", "-n", "10", "--accuracy", "0.7"])
        command = label_all(visit(profile, Path("run/audit")), truth, 10)
    main(command[3:])
    said = capsys.readouterr().out
    assert "Accuracy 100.0% on 10 checked" in said and "at least 70% right" in said and "54 of 54" in said

    promatch.main(["--predict", "run", "--out", "answers", "--device", "cpu"])
    for folder in ("run", "answers"):
        main(["sort", folder, "--out", f"{folder}-sorted", "--min-confidence", "0"])
        assert {path.name: path.parent.name for path in Path(f"{folder}-sorted").glob("*/*.png")} == truth

    main(["export", "run", "--out", "model.pt2"])
    files = {"about.json": ""}
    model = torch.export.load("model.pt2", extra_files=files).module()
    data, classes = (
        load("my photos", shape=promatch.load_model("run").shape),
        json.loads(files["about.json"])["classes"],
    )
    assert [classes[i] for i in model(data.all.x)["label"]] == [truth[name] for name in data.all.names]


def picked(out):
    table = rows(out / "to-label.csv")
    assert {row["label"] for row in table} == {""} and (out / ".fewlabels").exists() and (out / "review.html").exists()
    return [row["image"] for row in table]


def test_pick_takes_only_training_images_without_a_label(tmp_path, capsys):
    write_photos(tmp_path / "photos", [f"{part}/{i}.png" for part in ("train", "test") for i in range(5)])
    (tmp_path / "labels.csv").write_text("image,label\ntrain/0.png,red\ntrain/1.png,green\n")
    words = ["pick", str(tmp_path / "photos"), "--labels", str(tmp_path / "labels.csv"), "--out", str(tmp_path / "out")]
    main([*words, *TINY])
    assert sorted(picked(tmp_path / "out")) == ["train/2.png", "train/3.png", "train/4.png"]
    assert "Only 3" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="choose a new one"):
        main([*words, *TINY])


def test_pick_reads_a_table_and_sets_aside_labels_that_cover_everything(blobs, tmp_path, capsys):
    main(["pick", str(blobs), "-n", "4", "--out", str(tmp_path)])
    assert {int(name.removeprefix("train/")) % 4 for name in picked(tmp_path)} == {0, 1, 2, 3}
    assert "as if it had none" in capsys.readouterr().out


def test_pick_has_the_scripts_flags_and_the_frozen_presets_encoder(capsys):
    scripts = Parser(None, ())
    tasks.add_flags(scripts, "any")
    shared = set(vars(scripts.parse_args([]))) - set(vars(Parser(None, ()).parse_args([]))) - {"dataset", "flip"}
    with pytest.raises(SystemExit):
        make_parser().parse_args(["pick", "--help"])
    help_text = capsys.readouterr().out
    assert [name for name in shared if f"--{name.replace('_', '-')} " not in help_text] == []
    assert pick.FROZEN.items() <= promatch.PRESETS["frozen"].items()
