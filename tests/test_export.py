import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from runs import ROOT, SCRIPTS, rows, train

import wrn
from fewlabels.__main__ import main
from fewlabels.answers import export
from fewlabels.answers.models import Classifier
from fewlabels.checkpoints import read_config
from fewlabels.features.encoder import Encoder
from fewlabels.features.trunk import Trunk
from fewlabels.reading.sources import Shape, load

STORED = ROOT / "tests" / "stored" / "format-1"
# Answers each NAME.npy with NAME.pt2 and NAME.onnx, as a first row alone and then the rest, in a process without us.
STRANGER = """
import json, pathlib, sys
sys.modules.update(dict.fromkeys(["fewlabels", "wrn", "randaugment", "promatch", "pec_cdc"]))
import numpy as np, onnxruntime, torch

def from_pt2(path):
    files = {"about.json": ""}
    model = torch.export.load(path, extra_files=files).module()
    return json.loads(files["about.json"]), lambda x: [t.numpy() for t in model(torch.from_numpy(x)).values()]

def from_onnx(path):
    session = onnxruntime.InferenceSession(path)
    about = json.loads(session.get_modelmeta().custom_metadata_map["about.json"])
    return about, lambda x: session.run(about["outputs"], {about["input"]: x})

results = {}
for ending, read in (("pt2", from_pt2), ("onnx", from_onnx)):
    for path in pathlib.Path().glob(f"*.{ending}"):
        (about, model), x = read(path), np.load(path.with_suffix(".npy"))
        columns = [np.concatenate(parts).tolist() for parts in zip(model(x[:1]), model(x[1:]))]
        results[path.name] = about, dict(zip(about["outputs"], columns))
print(json.dumps(results))
"""
pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")


def strangers_answers(folder):
    done = subprocess.run([sys.executable, "-I", "-c", STRANGER], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_both_formats_give_the_answers_of_predict(bars, blobs, tmp_path):
    runs = {
        train("promatch", bars, tmp_path / "scratch"): bars,
        train("promatch", blobs, tmp_path / "table"): blobs,
        shutil.copytree(STORED / "pec_cdc-photos", tmp_path / "old"): STORED / "photos",
    }
    (tmp_path / "old" / "cluster-names.csv").write_text("cluster,label\n1,猫\n", "utf-8")
    for run, dataset in runs.items():
        script = SCRIPTS[read_config(run)["script"]]
        flags = ["--dataset", str(dataset), "--out", str(tmp_path / "answers" / run.name), "--precision", "fp32"]
        script.main(["--predict", str(run), "--device", "cpu", *flags])
        x = load(str(dataset), shape=script.load_model(run).shape).all.x
        np.save(tmp_path / run.name, x.contiguous().numpy())
        for ending in ("pt2", "onnx"):
            main(["export", str(run), "--out", str(tmp_path / f"{run.name}.{ending}")])

    results = strangers_answers(tmp_path)
    assert len(results) == 2 * len(runs)
    for name, (about, columns) in results.items():
        folder = tmp_path / "answers" / name.partition(".")[0]
        expected = rows(folder / ("predictions.csv" if "classes" in about else "assignments.csv"))
        assert set(columns) == set(expected[0]) - {"image", "given", "suspect"}
        for column, values in columns.items():
            if column in ("label", "runner_up"):
                assert [about["classes"][i] for i in values] == [row[column].lstrip("'") for row in expected]
            else:
                assert values == pytest.approx([float(row[column]) for row in expected], rel=2e-3, abs=2e-3), name
        assert str(ROOT).encode() not in (tmp_path / name).read_bytes()
    about, _ = results["scratch.onnx"]
    assert about["shape"] == ["batch", 1, 12, 12] and "uint8" in about["preparation"]
    assert results["old.pt2"][0]["clusters"] == ["", "猫", ""]


def test_a_transformer_that_resizes_its_input_exports(tmp_path, monkeypatch):
    monkeypatch.setattr(wrn.Dinov2, "DEPTH", 2)
    monkeypatch.setattr(wrn.Dinov2, "TAPS", (1,))
    torch.manual_seed(0)
    expected = {}
    for side, ending in ((16, "onnx"), (48, "pt2")):
        shape = Shape((3, side, side))
        encoder = Encoder(shape, "dinov2-small", side=28)
        model = Classifier(Trunk(encoder, None, encoder.dim), torch.nn.Linear(encoder.dim, 3), shape, list("abc"))
        x = torch.randint(256, (5, *shape), dtype=torch.uint8)
        np.save(tmp_path / str(side), x.numpy())
        export.write(model.eval().requires_grad_(False), tmp_path / f"{side}.{ending}")
        expected[f"{side}.{ending}"] = pytest.approx(model(x)["confidence"].tolist(), abs=1e-3)
    assert {name: columns["confidence"] for name, (_, columns) in strangers_answers(tmp_path).items()} == expected


@pytest.mark.parametrize(
    ("script", "out", "complaint"),
    [
        ("promatch", "model.bin", "must end in"),
        ("promatch", "run/mine.onnx", "exists"),
        ("moco", "model.pt2", "no load_model"),
        ("json", "model.pt2", "not in"),
        ("tests/runs", "model.pt2", "not in"),
    ],
)
def test_what_cannot_be_exported_is_refused(script, out, complaint, tmp_path):
    run = shutil.copytree(STORED / "promatch-table", tmp_path / "run")
    (run / "mine.onnx").write_text("mine")
    (run / "config.json").write_text(json.dumps(json.loads((run / "config.json").read_text()) | {"script": script}))
    with pytest.raises(SystemExit, match=complaint):
        main(["export", str(run), "--out", str(tmp_path / out)])
    assert (run / "mine.onnx").read_text() == "mine" and not list(tmp_path.glob("model.*"))
