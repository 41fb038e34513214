"""The installed package, and a script copied beside a user's own files, work away from the checkout."""

import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MODULES = {path.stem for path in ROOT.glob("*.py")}
COMMANDS = {"promatch": "promatch", "moco": "moco-pretrain", "pec_cdc": "pec-cdc", "freematch": "freematch"}
BRIEF = {
    "promatch": "--encoder cnn-6-4 --steps 2 --device cpu",
    "freematch": "--encoder cnn-6-4 --steps 2 --device cpu --dataset bars.npz",
    "moco": "--encoder cnn-6-4 --epochs 1 --device cpu",
    "pec_cdc": "--encoder cnn-6-4 --epochs 1 --device cpu --start kmeans",
}
USERS_OWN = ("embeddings.py", "reports.py", "devices.py", "flags.py", "csv_files.py", "samples/__init__.py")
needs_fork = pytest.mark.skipif(os.name != "posix", reason="needs fork")


def serve(jobs):
    """Import torch once, then run each script in a fork, which may take the project's modules from `site` alone."""
    importlib.import_module("torch")
    for number, (site, script, flags) in enumerate(jobs):
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        for stream, name in ((1, "out"), (2, "err")):
            os.dup2(os.open(f"{number}.{name}", os.O_WRONLY | os.O_CREAT), stream)
        sys.path[:1], sys.argv = [str(Path(script).parent), site], [script, *flags.split()]
        status = 0
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as stop:
            if status := int(bool(stop.code)):
                print(stop.code, file=sys.stderr)
        for name, module in sys.modules.items():  # an editable install would supply what `site` lacks
            if name.partition(".")[0] in {*MODULES, "fewlabels"}:
                assert Path(module.__file__).is_relative_to(site), name
        sys.stdout.flush()
        os._exit(status)  # tearing torch down takes longer than the run


def run_all(folder, jobs):
    """Each job's exit status, output and errors."""
    env = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    argv = [sys.executable, __file__, json.dumps(list(jobs.values()), default=str)]
    statuses = subprocess.check_output(argv, cwd=folder, env=env, text=True, timeout=900).split()
    return {
        name: (int(status), *((folder / f"{number}.{stream}").read_text() for stream in ("out", "err")))
        for number, (name, status) in enumerate(zip(jobs, statuses, strict=True))
    }


def pip(verb, *words):
    offline = ["--quiet", "--no-deps", "--no-index", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", verb, *offline, *words], check=True, timeout=900)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout: a build leaves files behind, and would pack stale ones."""
    if int(metadata.version("setuptools").partition(".")[0]) < 77:
        pytest.skip("building offline needs setuptools 77 or later")
    source = tmp_path_factory.mktemp("source")
    for path in filter(Path.is_file, ROOT.glob("[!.]*")):
        shutil.copy(path, source)
    shutil.copytree(ROOT / "fewlabels", source / "fewlabels", ignore=shutil.ignore_patterns("__pycache__"))
    return source


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    pip("wheel", "--no-build-isolation", "--wheel-dir", dist, shutil.copytree(source, dist / "source"))
    return next(dist.glob("*.whl"))


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    pip("install", "--no-compile", "--target", site, wheel)
    return site


@pytest.fixture(scope="module")
def git_site(source, tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = tmp_path_factory.mktemp("git")
    repository = shutil.copytree(source, folder / "repository")
    shutil.copy(ROOT / ".gitignore", repository)
    git = "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    for words in ("init -q", "add .", "commit -q -m test"):
        subprocess.run([*git.split(), *words.split()], cwd=repository, check=True)
    pip("install", "--no-build-isolation", "--no-compile", "--target", folder / "site", f"git+{repository.as_uri()}")
    return folder / "site"


def test_the_wheel_holds_every_module_and_every_file_of_the_package(wheel, source):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    package = {path.relative_to(source).as_posix() for path in source.glob("fewlabels/**/*") if path.is_file()}
    assert names == {f"{module}.py" for module in MODULES} | package
    assert "fewlabels/reading/samples/digits.npz" in names


def test_every_command_leads_to_a_main():
    commands = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["scripts"]
    modules = {target.removesuffix(":main") for target in commands.values()}
    assert modules == MODULES - {"image_data", "wrn", "randaugment"} | {"fewlabels.__main__"}
    assert all(callable(importlib.import_module(module).main) for module in modules)


@needs_fork
@pytest.mark.parametrize("installed", ["site", "git_site"], ids=["from a wheel", "from a git URL"])
def test_the_installed_commands_work_and_find_the_digits(installed, request, bars, tmp_path):
    site = request.getfixturevalue(installed)
    shutil.copy(bars, tmp_path)
    more = {"moco": "--dataset bars.npz", "pec_cdc": "--dataset bars.npz --moco-ckpt moco"}
    jobs = {s: (site, site / "bin" / name, f"{BRIEF[s]} --out {s} {more.get(s, '')}") for s, name in COMMANDS.items()}
    jobs["eval"] = (site, site / "bin" / "eval-cluster", "pec_cdc/assignments.csv --labels bars.npz")
    jobs["fewlabels"] = (site, site / "bin" / "fewlabels", "summary promatch")
    results = run_all(tmp_path, jobs)
    for status, _, errors in results.values():
        assert status == 0, errors
    assert len((tmp_path / "promatch" / "predictions.csv").read_text().splitlines()) > 1000
    scores = dict(line.split() for line in results["eval"][1].splitlines())
    assert 0.33 < float(scores["acc"]) <= 1


@needs_fork
def test_a_copied_script_runs_beside_a_users_own_files(site, bars, tmp_path):
    (tmp_path / "samples").mkdir()
    for name in USERS_OWN:
        (tmp_path / name).write_text(f"raise RuntimeError('the script imported our {name}')")
    (tmp_path / "samples/digits.npz").write_text("our own digits")
    shutil.copy(bars, tmp_path)
    more = {"moco": "--dataset bars.npz", "pec_cdc": "--dataset bars.npz --moco-ckpt moco --freeze"}
    copies = {script: shutil.copy(ROOT / f"{script}.py", tmp_path / f"my_{script}.py") for script in COMMANDS}
    results = run_all(
        tmp_path, {s: (site, copy, f"{BRIEF[s]} --out {s} {more.get(s, '')}") for s, copy in copies.items()}
    )
    for script, (status, _, errors) in results.items():
        assert status == 0, errors
        assert (tmp_path / script / "features.npz").exists()


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
