"""The layout, the docs and the package."""

import ast
import functools
import graphlib
import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, python

from trainspeed.benchmark.sweeps.suite import tomllib
from trainspeed.cli import COMMANDS, build_parser
from trainspeed.core import extras, versions

# Each of these may import only those before it.
FOLDERS = [
    "core",
    "gpus",
    "zoo",
    "results",
    "accelerate",
    "benchmark",
    "features",
    "library",
    "cli",
]
FRAMEWORKS = {
    "torch",
    "torchvision",
    "timm",
    "thop",
    "triton",
    "jax",
    "torchax",
    "oneflow",
    "flowvision",
}
FRAMEWORKS |= {"transformers", "peft", "torchao", "diffusers", "bitsandbytes"}


# A worker may run in an interpreter that has only its framework, and what that depends on.
ALLOWED_IN_WORKERS = {
    *FRAMEWORKS,
    *sys.stdlib_module_names,
    "trainspeed",
    "numpy",
    "PIL",
    "cloudpickle",
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "trainspeed").rglob("*.py")
}


@functools.cache
def imports(module):
    """Returns each module that this one imports, and whether the import is inside a function."""
    tree = ast.parse(MODULES[module].read_text(encoding="utf-8"))
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    deferred = {node for function in functions for node in ast.walk(function)}
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [(alias.name, node in deferred) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                found.append((submodule if submodule in MODULES else node.module, node in deferred))
    return found


def folder_of(module):
    return module.split(".")[1]


def test_a_folder_imports_only_the_folders_before_it():
    for module in MODULES.keys() - {"trainspeed", "trainspeed.__main__"}:
        for imported, is_deferred in imports(module):
            if imported not in MODULES:
                continue
            folders = (folder_of(module), folder_of(imported))
            if folders in [("benchmark", "features"), ("benchmark", "accelerate")]:
                assert is_deferred, f"{module} must import {imported} only when a run needs it"
            else:
                assert FOLDERS.index(folders[1]) <= FOLDERS.index(folders[0]), (module, imported)


def test_only_workers_import_a_framework():
    for module in MODULES:
        runs_in_worker = bool({"worker", "zoo", "accelerate"} & set(module.split(".")))
        packages = {imported.partition(".")[0] for imported, _ in imports(module)}
        if runs_in_worker:
            assert packages <= ALLOWED_IN_WORKERS, module
        else:
            assert packages.isdisjoint(FRAMEWORKS), module


def test_there_is_no_import_cycle():
    graph = {module: {name for name, _ in imports(module)} - {module} for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= MODULES.keys()


def test_help_loads_nothing_heavy():
    code = (
        "from trainspeed.cli import COMMANDS, build_parser\n"
        "[build_parser(command).format_help() for command in COMMANDS]\n"
        "print(sorted({'torch', 'matplotlib', 'sqlite_utils', 'numpy'} & set(sys.modules)))"
    )
    assert python(code, stdout=subprocess.PIPE).communicate()[0] == "[]\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_the_rest_is_one_flag_away(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    texts = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            build_parser(command).parse_args([flag])
        texts.append(capsys.readouterr().out)
    assert len(texts[0].splitlines()) <= 50 and "--help-all" in texts[0]
    assert all(
        action.option_strings[0] in texts[1]
        for action in build_parser(command)._actions
        if action.option_strings
    )
    assert command != "run" or texts[0].splitlines()[2] == "examples:"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_and_option_is_documented(command):
    docs = "".join(
        path.read_text(encoding="utf-8")
        for path in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    )
    options = [
        action.option_strings for action in build_parser(command)._actions if action.option_strings
    ]
    assert re.search(rf"`{command}[` ]", docs)
    written = set(re.findall(r"(?<![\w-])--\w[\w-]*", docs))
    assert [names for names in options if not written.intersection(names)] == []


def test_the_docs_link_to_files_and_headings_that_exist():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for name, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.+)", target.read_text("utf-8"))
                assert anchor in [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ], page


def test_requirements_match_the_package():
    listed = [
        line
        for line in (ROOT / "requirements.txt").read_text().splitlines()
        if not line.startswith("#")
    ]
    assert sorted(listed) == sorted(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )


def test_the_extras_require_the_versions_that_a_run_checks():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounds = {}
    for requirements in project["optional-dependencies"].values():
        for requirement in requirements:
            library, version = requirement.split(">=")
            # An extra that is listed later may need a newer version of the same library.
            assert not versions.is_before(version, bounds.setdefault(library, version))
    assert bounds == extras.LOWEST_VERSIONS


@pytest.mark.slow
def test_the_wheel_does_the_main_job_outside_the_checkout(tmp_path, model_file):
    def run(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, site := tmp_path / "site", "zip")
    assert [path.name for path in site.iterdir() if not path.name.endswith(".dist-info")] == [
        "trainspeed"
    ]

    home = {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path / "data"), "PYTHONPATH": str(site)}
    home["WIN_PD_OVERRIDE_LOCAL_APPDATA"] = str(tmp_path / "data")
    environment = {
        name: value for name, value in os.environ.items() if name != "TRAINSPEED_DB"
    } | home
    command = [sys.executable, "-m", "trainspeed"]
    run(*command, "-m", "SqueezeNet1_1", "-b", "2", "-s", "32", "--steps", "3", env=environment)
    run(*command, "plot", "--compare", env=environment)
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(tmp_path.glob("**/trainspeed/results/local/SqueezeNet1_1*.json"))) == 1


def test_every_kernel_launch_says_whether_to_fuse_multiply_adds():
    """Triton 3.9 warns about a launch that does not, and Triton 3.10 turns the fusion off."""
    launches = [
        (path, [keyword.arg for keyword in node.keywords])
        for path in (ROOT / "trainspeed" / "accelerate").rglob("*.py")
        if "@triton.jit" in path.read_text("utf-8")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)
    ]
    assert launches
    assert [path for path, keywords in launches if "enable_fp_fusion" not in keywords] == []
