"""A run that is killed, stopped or fails loses nothing, and nothing overwrites it."""

import errno
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import SCRIPTS, assert_same_weights, before_step, flags, stop_after, train, untimed_metrics, weights

from fewlabels import checkpoints, devices, messages, run_folder
from fewlabels.features import pretrained
from fewlabels.messages import BadInput

FROZEN = "--preset frozen --weights none"
CASES = {  # script, data, flags, and the step in whose checkpoint the run is killed
    "promatch": ("promatch", "bars", "", 8),
    "promatch-frozen": ("promatch", "bars", f"{FROZEN} --steps 16", 6),
    "promatch-table": ("promatch", "blobs", FROZEN, 6),
    "promatch-fast": ("promatch", "bars", "--preset fast", 6),
    "pec_cdc-scratch": ("pec_cdc", "bars", "--preset scratch --epochs 4", 6),
    "flexmatch": ("freematch", "bars", "--threshold flexmatch", 6),
    "moco": ("moco", "bars", "", 6),
    "pec_cdc": ("pec_cdc", "bars", "--epochs 4", 6),
    "pec_cdc-frozen": ("pec_cdc", "bars", f"{FROZEN} --variant pec-cdc --epochs 4", 6),
    "pec_cdc-table": ("pec_cdc", "blobs", "--variant cdc --mini-clusters 50 --epochs 4", 6),
}
FIRST_OUTPUT = {"promatch": "predictions.csv", "moco": "features.npz", "pec_cdc": "assignments.csv"}
FIRST_OUTPUT["freematch"] = FIRST_OUTPUT["promatch"]


def refusal(script, *argv):
    """The one line with which the command stops."""
    with pytest.raises(SystemExit) as stop:
        SCRIPTS[script].main([str(word) for word in argv])
    line = stop.value.code
    assert isinstance(line, str) and line.startswith("error: ") and "\n" not in line
    return line


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_step(run):
    return checkpoints.read_checkpoint(run, None)["step"]


def config(run):
    return json.loads((run / "config.json").read_text())


def assert_same_run(one, other):
    assert_same_weights(one, other)
    assert untimed_metrics(one) == untimed_metrics(other)
    ours, theirs = contents(one), contents(other)
    assert ours.keys() == theirs.keys()
    dated_or_named = {"config.json", "metrics.csv", "checkpoint.pt", "features.npz", "review.html"}
    for name in ours.keys() - dated_or_named:
        assert ours[name] == theirs[name], name
    np.testing.assert_equal(dict(np.load(one / "features.npz")), dict(np.load(other / "features.npz")))


@pytest.fixture(scope="module")
def halves(bars, tmp_path_factory):
    """A run of each script, stopped after 5 of its 12 steps. Not to be changed."""
    folder = tmp_path_factory.mktemp("halves")
    for script in SCRIPTS:
        stop_after(5, script, flags(script, bars, folder / script))
    return folder


@pytest.fixture
def run(script, halves, tmp_path):
    return shutil.copytree(halves / script, tmp_path / "run")


every_script = pytest.mark.parametrize("script", SCRIPTS)


# ---------------------------------------------------------------- real processes


def signalled(script, argv, number, name, nth, log, cache):
    """Run in a process of its own, which gets a signal as it writes the file `name` for the nth time."""
    os.environ["XDG_CACHE_HOME"] = cache
    replace, writes = os.replace, itertools.count(1)

    def replace_after_signal(source, target):
        if Path(target).name == name and next(writes) == nth:
            os.kill(os.getpid(), number)
        replace(source, target)

    os.replace = replace_after_signal
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    SCRIPTS[script].main(argv)


@pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
@pytest.mark.parametrize("case", CASES)
def test_a_run_broken_five_times_ends_as_an_unbroken_one(case, request, tmp_path, monkeypatch):
    script, data, more, step = CASES[case]
    dataset, run, log = request.getfixturevalue(data), tmp_path / "broken", tmp_path / "log"
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "torch._dynamo", "torchvision"])  # the slow imports, once for all
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # where the server finds this file
    resume = ["--resume", str(run)]

    def status(argv, *when):
        process = processes.Process(target=signalled, args=(script, argv, *when, log, str(tmp_path)), daemon=True)
        process.start()
        process.join(600)
        assert "Traceback" not in log.read_text()
        return process.exitcode

    assert status(flags(script, dataset, run, *more.split()), signal.SIGKILL, "checkpoint.pt", 1) == -9
    assert not (run / "checkpoint.pt").exists()

    assert status([*resume, "--save-seconds", "0"], signal.SIGKILL, "checkpoint.pt", step) == -9
    assert saved_step(run) == step - 1 and list(run.glob(".checkpoint.pt.*.tmp"))

    for number in (signal.SIGTERM, signal.SIGINT):
        before = saved_step(run)
        assert status([*resume, "--save-seconds", "0"], number, "checkpoint.pt", 1) == 128 + number
        assert saved_step(run) == before + 2
        assert (
            log.read_text().splitlines()[-1] == f"Stopped and saved at step {before + 2}. Carry on with --resume {run}"
        )

    assert status(resume, signal.SIGKILL, FIRST_OUTPUT[script], 1) == -9
    whole = train(script, dataset, tmp_path / "whole", *more.split())
    assert saved_step(run) == saved_step(whole) and not (run / FIRST_OUTPUT[script]).exists()

    SCRIPTS[script].main(resume)
    assert_same_run(run, whole)


@every_script
def test_a_signal_saves_between_the_usual_checkpoints(script, halves):
    assert saved_step(halves / script) == 5


def test_a_second_ctrl_c_does_not_wait_and_the_handlers_are_put_back(bars, tmp_path, monkeypatch):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    before_step(monkeypatch, 2, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(SystemExit, match="130"):
        train("promatch", bars, tmp_path, "--save-seconds", 0)
    assert saved_step(tmp_path) == 2
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


# ---------------------------------------------------------------- flags and paths


@every_script
def test_the_first_command_resumes_from_another_folder(script, bars, halves, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(bars, "bars.npz")
    shutil.copy(halves / "moco" / "checkpoint.pt", "encoder.pt")
    argv = flags(script, "bars.npz", "run", "--weights", "encoder.pt", "--batch", 100)  # MoCo lowers it to 75
    stop_after(1, script, argv)
    stop_after(2, script, [*argv, "--resume", "run"])
    Path("run/checkpoint.pt").unlink()  # so the weights must be found again, too
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    stop_after(3, script, [*argv, "--resume", "../run"])
    stop_after(4, script, ["--resume", "../run"])
    assert saved_step(tmp_path / "run") == 4 and not os.listdir()


@every_script
def test_the_data_may_move(script, run, bars, tmp_path):
    stop_after(6, script, ["--resume", str(run), "--dataset", str(shutil.copy(bars, tmp_path / "moved.npz"))])
    assert saved_step(run) == 6


@every_script
def test_other_settings_or_data_are_refused_by_name(script, run, bars, tmp_path):
    before = contents(run)
    for flag, value in (("--lr", 0.5), ("--seed", 1), ("--weights", "hub"), ("--out", tmp_path / "other")):
        assert f"{flag} {value} conflicts" in refusal(script, "--resume", run, flag, value)
    for name in ("train_x", "train_y"):
        arrays = dict(np.load(bars))
        arrays[name].flat[0] ^= 1
        np.savez(changed := tmp_path / f"{name}.npz", **arrays)
        assert f"--dataset {changed} has other images" in refusal(script, "--resume", run, "--dataset", changed)
    assert contents(run) == before


@pytest.mark.parametrize("word", ["none", "hub"])
def test_words_do_not_become_paths(word, halves, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pretrained, "download", lambda name: halves / "moco" / "checkpoint.pt")
    for name in ("digits", "none", "hub"):
        Path(name).mkdir()
    stop_after(1, "promatch", flags("promatch", "digits", "run", "--weights", word, "--data-dir", "digits"))
    stored = config(tmp_path / "run")
    assert (stored["dataset"], stored["weights"], stored["data_dir"]) == ("digits", word, str(tmp_path / "digits"))


# ---------------------------------------------------------------- nothing is overwritten


@every_script
def test_an_out_that_holds_a_run_is_refused(script, run, bars):
    before = contents(run)
    assert "already holds a run" in refusal(script, *flags(script, bars, run))
    assert "is a file" in refusal(script, *flags(script, bars, run / "metrics.csv"))
    assert contents(run) == before


@pytest.mark.parametrize("script", ["promatch", "pec_cdc"])
def test_predict_overwrites_neither_a_run_nor_answers(script, run, bars, tmp_path):
    argv = ["--predict", str(run), "--dataset", str(bars), "--device", "cpu", "--out"]
    SCRIPTS[script].main([*argv, str(tmp_path / "answers")])
    before = contents(tmp_path)
    for out in (run, tmp_path / "answers"):
        assert "already holds a run" in refusal(script, *argv, out)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("loser", ["train", "predict"])
@pytest.mark.parametrize("winner", ["train", "predict"])
def test_of_two_runs_that_race_for_an_out_one_is_refused(loser, winner, bars, halves, tmp_path, monkeypatch):
    out, mkdir, won = tmp_path / "out", Path.mkdir, {}
    commands = {
        "train": flags("promatch", bars, out, "--steps", 1),
        "predict": ["--predict", str(halves / "promatch"), "--dataset", str(bars), "--out", str(out)],
    }

    def overtaken(path, *args, **kwargs):  # the rival comes after the loser has seen that the folder is free
        mkdir(path, *args, **kwargs)
        if path == out:
            monkeypatch.setattr(Path, "mkdir", mkdir)
            SCRIPTS["promatch"].main(commands[winner])
            won.update(contents(out))

    monkeypatch.setattr(Path, "mkdir", overtaken)
    assert "already holds a run" in refusal("promatch", *commands[loser])
    assert won and contents(out) == won


def test_runs_that_begin_in_one_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run_folder, "time", types.SimpleNamespace(strftime=lambda _: "now"))
    names = [run_folder.claim(None, "predictions", "predictions.csv").as_posix() for _ in range(2)]
    assert names == ["runs/predictions-now", "runs/predictions-now-2"]


# ---------------------------------------------------------------- failures


def fill_disk(patch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(os, "fsync", full)


@every_script
def test_a_full_disk_leaves_the_last_checkpoint(script, run, monkeypatch):
    before = contents(run)
    before_step(monkeypatch, 5, lambda _: fill_disk(monkeypatch))
    line = refusal(script, "--resume", run, "--save-seconds", 0)
    assert "No space left" in line and "checkpoint.pt" in line
    assert contents(run) == before


def test_a_locked_metrics_csv_does_not_end_the_run(bars, tmp_path, monkeypatch, capsys):
    replace = os.replace

    def as_on_windows(source, target):
        if Path(target).name == "metrics.csv" and Path(target).exists():
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", as_on_windows)
        run = train("promatch", bars, tmp_path)
    assert capsys.readouterr().out.count("metrics.csv is locked") == 1
    assert saved_step(run) == 12 and len(untimed_metrics(run)) == 1 and not list(run.glob(".*.tmp"))
    SCRIPTS["promatch"].main(["--resume", str(run)])
    assert [row["step"] for row in untimed_metrics(run)] == ["4", "8", "12"]


def test_a_run_that_could_not_begin_leaves_its_out_free(bars, tmp_path, monkeypatch):
    fill_disk(monkeypatch)
    assert "No space left" in refusal("moco", *flags("moco", bars, tmp_path))
    assert not contents(tmp_path)


@every_script
@pytest.mark.parametrize("step", [5, 7])  # inside an epoch, and at its end
def test_weights_that_blow_up_leave_the_last_good_checkpoint(script, step, run, monkeypatch):
    def blow_up(run):
        run.optimisers[0].parameters[-1].data.fill_(torch.nan)

    before_step(monkeypatch, step, blow_up)
    line = refusal(script, "--resume", run, "--save-seconds", 0)
    assert "no longer finite" in line and "The last good checkpoint stays" in line
    assert saved_step(run) == step and all(tensor.isfinite().all() for tensor in weights(run).values())


@every_script
def test_a_rate_that_is_far_too_high_gets_one_line(script, bars, tmp_path):
    assert "no longer finite" in refusal(script, *flags(script, bars, tmp_path, "--lr", 1e30))


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@every_script
def test_a_bad_checkpoint_gets_one_line(script, run, halves, bars, tmp_path):
    path, other = run / "checkpoint.pt", "promatch" if script == "moco" else "moco"
    whole, good = path.read_bytes(), checkpoints.read_checkpoint(run, script)
    faults = [
        (b"", "cut short"),
        (whole[: len(whole) // 2], "cut short"),
        (good | {"model": MakesFolder(tmp_path / "ran")}, "pickled code"),
        ({"state_dict": good["model"]}, "not written by fewlabels"),
        ((halves / other / "checkpoint.pt").read_bytes(), f"is from {other}.py, not {script}.py"),
        (good | {"format": checkpoints.FORMAT + 1}, "from a later fewlabels"),
        ({"format": checkpoints.FORMAT, "script": script}, "is damaged"),
    ]
    for content, cause in faults:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        before = contents(tmp_path)
        lines = [refusal(script, "--resume", run)]
        if script != "moco":
            lines.append(refusal(script, "--predict", run, "--dataset", bars, "--out", tmp_path / "answers"))
        assert all(cause in line and str(path) in line for line in lines)
        assert contents(tmp_path) == before and not (tmp_path / "ran").exists()


@every_script
def test_a_bad_config_gets_one_line(script, run):
    path, good = run / "config.json", config(run)
    faults = [
        (b"", "is damaged"),
        (path.read_bytes()[:100], "is damaged"),
        (b"\x80\x81", "is damaged"),
        ([], "not written by fewlabels"),
        (good | {"script": "other"}, "is from other.py"),
        (good | {"format": checkpoints.FORMAT + 1}, "from a later fewlabels"),
        (good | {"typed": None}, "is damaged"),
        *(({key: good[key] for key in good if key != lost}, f"no {lost}") for lost in ("device", "fingerprint")),
    ]
    for content, cause in faults:
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        line = refusal(script, "--resume", run)
        assert cause in line and str(path) in line
    path.unlink()
    assert "holds no run" in refusal(script, "--resume", run)


def test_a_checkpoint_of_another_network_gets_one_line():
    with pytest.raises(BadInput, match=r"^the checkpoint does not fit its settings: .*size mismatch[^\n]*$"):
        checkpoints.restore(torch.nn.Linear(2, 3), torch.nn.Linear(2, 4).state_dict())


# ---------------------------------------------------------------- the clock


def slow_clock(patch, seconds):
    """A clock for run_folder on which each step takes this long, and nothing else takes any time."""
    clock, seed = types.SimpleNamespace(now=0, monotonic=lambda: clock.now), devices.seed

    def tick(*args):
        clock.now += seconds
        seed(*args)

    patch.setattr(run_folder, "time", clock)
    patch.setattr(messages, "time", clock)
    patch.setattr(devices, "seed", tick)


@every_script
@pytest.mark.parametrize(("seconds", "warnings"), [(86400, 1), (60, 0)])
def test_a_run_of_days_says_so_once_and_names_a_quicker_way(script, seconds, warnings, run, monkeypatch, capsys):
    slow_clock(monkeypatch, seconds)
    stop_after(8, script, ["--resume", str(run)])
    advice = "--preset frozen" if script == "pec_cdc" else "--preset fast"
    said = capsys.readouterr().out
    assert said.count("At this speed") == said.count(f"the run will take 6.0 days. Try {advice},") == warnings


def test_checkpoints_come_by_the_clock_and_after_each_row(bars, tmp_path, monkeypatch):
    slow_clock(monkeypatch, 40)
    saved = []
    monkeypatch.setattr(run_folder.Run, "save", lambda run: saved.append(run.step))
    train("promatch", bars, tmp_path, "--eval-every", 7, "--save-seconds", 120)
    assert saved == [3, 6, 7, 10, 12, 12]  # the last one adds what is fitted to the finished model
