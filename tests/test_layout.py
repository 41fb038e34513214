"""Imports run one way: scripts → eval_cluster, image_data → fewlabels → wrn, randaugment."""

import ast
import sys

import pytest
from runs import ROOT, SCRIPTS

FRONTS, LEAVES = {"eval_cluster", "image_data"}, {"wrn", "randaugment"}
LIBRARIES = sys.stdlib_module_names | {"torch", "torchvision", "PIL", "numpy"}
PACKAGE = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("fewlabels/**/*.py"))
MAY_NAME_SCRIPTS = {"fewlabels/__main__.py", "fewlabels/old_formats.py"}


def tree(path):
    return ast.parse((ROOT / path).read_bytes())


def imports(path):
    """The top-level packages that a file imports, anywhere in its text."""
    nodes = list(ast.walk(tree(path)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module if not node.level else "fewlabels" for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def words(node):
    """The names and the strings in some code, without its docstrings."""
    docstrings = {each.value for each in ast.walk(node) if isinstance(each, ast.Expr)}
    for each in set(ast.walk(node)) - docstrings:
        for field in ("id", "attr", "arg", "name", "value"):
            if isinstance(word := getattr(each, field, None), str):
                yield word


def test_the_top_level_holds_only_scripts_their_fronts_and_the_leaves():
    assert {path.stem for path in ROOT.glob("*.py")} == {*SCRIPTS, *FRONTS, *LEAVES}


@pytest.mark.parametrize("module", sorted({*SCRIPTS, *FRONTS, *LEAVES}))
def test_a_top_level_file_imports_only_what_lies_below_it(module):
    below = set() if module in LEAVES else {"fewlabels"} | LEAVES | FRONTS
    assert imports(f"{module}.py") <= LIBRARIES | below


def test_the_package_imports_only_itself_and_the_leaves():
    for path in PACKAGE:
        allowed = LIBRARIES | LEAVES | {"fewlabels"}
        if path == "fewlabels/__main__.py":
            allowed |= {*SCRIPTS, *FRONTS}
        if "export" in path:
            allowed |= {"onnx", "onnxscript"}
        assert imports(path) <= allowed, path


def test_the_package_knows_no_scripts_name():
    names = {"promatch", "pec_cdc", "freematch", "moco.py"}  # "moco" alone is also a view, and a kind of checkpoint
    for path in set(PACKAGE) - MAY_NAME_SCRIPTS:
        found = [word for word in words(tree(path)) if word == "moco" or any(name in word for name in names)]
        assert not found, path


@pytest.mark.parametrize("script", SCRIPTS)
def test_only_a_scripts_presets_ask_whether_it_is_frozen(script):
    for node in tree(f"{script}.py").body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name != "parse_args":
            assert not {"freeze", "frozen"} & set(words(node)), node.name


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_shows_its_own_update(script):
    (update,) = (node for node in tree(f"{script}.py").body if getattr(node, "name", "") == "update")
    assert {"backward", "step"} <= {node.attr for node in ast.walk(update) if isinstance(node, ast.Attribute)}
