"""The wheel, and a method script copied with its helpers, work away from the checkout."""

import ast
import json
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MODULES = {path.stem for path in ROOT.glob("*.py")}
METHODS = {"promatch": "promatch", "moco": "moco-pretrain", "pec_cdc": "pec-cdc"}  # and their commands
HELPERS = MODULES - set(METHODS)
BRIEF = {
    "promatch": "--encoder cnn-6-4 --steps 2 --device cpu",
    "moco": "--encoder cnn-6-4 --epochs 1 --device cpu",
    "pec_cdc": "--encoder cnn-6-4 --epochs 1 --device cpu --start kmeans",
}
needs_fork = pytest.mark.skipif(os.name != "posix", reason="needs fork")


def imports(module):
    """The top-level packages that a module imports, anywhere in its text."""
    nodes = list(ast.walk(ast.parse((ROOT / f"{module}.py").read_bytes())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize("module", sorted(MODULES))
def test_it_imports_only_helpers_and_the_stated_packages(module):
    assert imports(module) <= sys.stdlib_module_names | {"torch", "torchvision", "PIL", "numpy"} | HELPERS


def serve(jobs):
    """Import torch once, then run each script in a fork, which may take the project's modules from `home` alone."""
    import torch._dynamo  # noqa: F401
    import torchvision  # noqa: F401

    for number, (home, script, flags) in enumerate(jobs):
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        for stream, name in ((1, "out"), (2, "err")):
            os.dup2(os.open(f"{number}.{name}", os.O_WRONLY | os.O_CREAT), stream)
        sys.path[0], sys.argv = home, [script, *flags.split()]
        status = 0
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as stop:
            if status := int(bool(stop.code)):
                print(stop.code, file=sys.stderr)
        for name in MODULES & set(sys.modules):  # an editable install would supply what `home` lacks
            assert Path(sys.modules[name].__file__).parent == Path(home), name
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
def wheel(tmp_path_factory):
    if int(metadata.version("setuptools").partition(".")[0]) < 77:
        pytest.skip("building offline needs setuptools 77 or later")
    source = tmp_path_factory.mktemp("source")  # a build leaves files behind, and would pack stale ones
    for path in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(path, source)
    shutil.copytree(ROOT / "samples", source / "samples")
    pip("wheel", "--no-build-isolation", "--wheel-dir", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_holds_every_module_and_the_digits(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {f"{module}.py" for module in MODULES} | {"samples/digits.npz", "samples/README.md"}


@needs_fork
def test_the_installed_commands_work_and_find_the_digits(wheel, bars, tmp_path):
    site = tmp_path / "site"
    pip("install", "--target", site, wheel)
    shutil.copy(bars, tmp_path)
    more = {"promatch": "", "moco": "--dataset bars.npz", "pec_cdc": "--dataset bars.npz --moco-ckpt moco"}
    jobs = {s: (site, site / "bin" / name, f"{BRIEF[s]} --out {s} {more[s]}") for s, name in METHODS.items()}
    jobs["eval"] = (site, site / "bin" / "eval-cluster", "pec_cdc/assignments.csv --labels bars.npz")
    results = run_all(tmp_path, jobs)
    for status, _, errors in results.values():
        assert status == 0, errors
    assert len((tmp_path / "promatch" / "predictions.csv").read_text().splitlines()) > 1000
    scores = dict(line.split() for line in results["eval"][1].splitlines())
    assert 0.33 < float(scores["acc"]) <= 1


@pytest.fixture(scope="module")
def copies(bars, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("copies"), {}
    shutil.copy(bars, folder)
    for script in METHODS:
        home = folder / script
        home.mkdir()
        for module in (script, *HELPERS):
            shutil.copy(ROOT / f"{module}.py", home)
        for dataset in ("bars.npz", "digits"):
            flags = f"{BRIEF[script]} --weights none --dataset {dataset} --out {script}/run-{Path(dataset).stem}"
            jobs[script, dataset] = (home, home / f"{script}.py", flags)
    return folder, run_all(folder, jobs)


@needs_fork
@pytest.mark.parametrize("script", METHODS)
def test_a_script_copied_with_the_helpers_runs(script, copies):
    folder, results = copies
    status, _, errors = results[script, "bars.npz"]
    assert status == 0, errors
    assert (folder / script / "run-bars" / "features.npz").exists()


@needs_fork
@pytest.mark.parametrize("script", METHODS)
def test_a_copy_without_the_digits_says_what_to_do(script, copies):
    status, _, errors = copies[1][script, "digits"]
    (line,) = errors.splitlines()
    assert status == 1 and line.startswith("error: ") and "samples" in line and "--dataset" in line


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
