"""What users stored with a release, and what they wrote against it, keeps working.

`scripts/pin_release.py` made each folder in `released/` by running the released commit.
Never edit them.
"""

import csv
import dataclasses
import inspect
import io
import json
import shlex
import shutil

import pytest
from helpers import ROOT, python

import trainspeed
from trainspeed.cli import build_parser
from trainspeed.core.comparability import comparison_key

DATA = ROOT / "tests" / "data"


class Release:
    def __init__(self, folder):
        self.folder, self.record = folder, json.loads((folder / "record.json").read_text("utf-8"))
        rows = map(json.loads, (folder / "rows.jsonl").read_text("utf-8").splitlines())
        self.rows = {row["id"]: row for row in rows}

    def as_released(self, rows):
        """Without the columns that came later."""
        return {row["id"]: {name: row[name] for name in self.rows[row["id"]]} for row in rows}


# The first is what commit 971f580 wrote.
RELEASES = {
    name: Release(ROOT / "tests" / "released" / name) for name in ("format-1", "d818696", "d8dabc6")
}
LATEST = RELEASES["d8dabc6"]
in_the_latest = pytest.mark.parametrize("release", ["d8dabc6"], indirect=True)


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    shutil.copytree(RELEASES[request.param].folder, tmp_path, dirs_exist_ok=True)
    return RELEASES[request.param]


@pytest.mark.parametrize("lost", [None, "results.db", "results.db.runs"])
def test_every_run_opens_whole(cli, release, tmp_path, lost):
    if lost:
        (tmp_path / lost).rename("elsewhere")
    result = cli("plot", "--db", "results.db", "--raw", "--json")
    assert release.as_released(result.rows) == release.rows and result.err == ""
    files = [
        json.loads(file.read_text("utf-8"))
        for file in (release.folder / "results.db.runs").iterdir()
    ]
    runs = trainspeed.load_runs("results.db")
    assert {run.id: run.document() for run in runs} == {
        document["id"]: document for document in files
    }
    assert all(run.content_id() == run.id for run in runs)


@pytest.mark.parametrize("source", ["results.db", "results.db.runs", "rows.jsonl"])
def test_what_it_wrote_imports_with_the_same_ids(cli, release, source):
    assert {row["id"] for row in cli("import", source, "--json").rows} == release.rows.keys()


def test_other_tools_figures_get_the_ids_that_they_had(cli, release):
    files = [
        "table.md",
        "scaling.csv",
        "speed-stats.txt",
        *(path.name for path in DATA.glob("bench*.csv")),
    ]
    rows = cli("import", *(DATA / name for name in files), "--json").rows
    assert len(rows) == 15 and release.as_released(rows).items() <= release.rows.items()


def test_pools_and_labels_stay(cli, release):
    pools = [row["run_ids"] for row in cli("plot", "--db", "results.db", "--json").rows]
    assert sorted(pools) == sorted(release.record["pools"])
    lines = [
        line.split("|")
        for line in cli("plot", "--db", "results.db", "--raw", "--table", "md").out.splitlines()
    ]
    expected = (release.folder / "table.md").read_text("utf-8")
    kept = [
        index for index, title in enumerate(lines[0]) if title != " Tokens/s " or title in expected
    ]
    assert "".join("|".join(cells[index] for index in kept) + "\n" for cells in lines) == expected


# A watched script is known by its place, which is another here.
MEASURED = [name for name in LATEST.record["measured"] if name != "watch"]


@pytest.mark.parametrize(
    "release",
    [*(pytest.param(name, marks=pytest.mark.slow) for name in ("format-1", "d818696")), "d8dabc6"],
    indirect=True,
)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.compiler, pytest.mark.slow] if n == "fast" else [])
        for n in MEASURED
    ],
)
def test_a_new_run_of_the_same_case_joins_the_old_pool(cli, release, name):
    """These cases also use every hook of a model file."""
    if name not in release.record["measured"]:
        pytest.skip("that release had no such case")
    arguments, old_id, keys = release.record["measured"][name]
    new, old = (
        cli(*shlex.split(arguments), "--db", "results.db", "--json").row,
        release.rows[old_id],
    )
    assert set(keys.split()) <= new.keys()
    same = ("status", "lr", "params", "macs", "label", "price_per_hour", "backend", "side", "error")
    if (
        name == "hooks" and release is RELEASES["format-1"]
    ):  # That release missed its one product, which is with a vector.
        old = old | {"macs": 300}
    assert [new[column] for column in same] == [old[column] for column in same]
    stored = {run.id: run.row() for run in trainspeed.load_runs("results.db")}
    that_machine = {column: old[column] for column in ("device", "framework_version")}
    assert comparison_key(stored[new["id"]] | that_machine) == comparison_key(stored[old_id])


@pytest.mark.parametrize("arguments", LATEST.record["keys"])
@in_the_latest
def test_json_keys_stay(cli, release, arguments):
    assert (
        set(release.record["keys"][arguments].split())
        <= cli(*shlex.split(arguments), "--json").rows[-1].keys()
    )


def test_an_export_keeps_its_columns_in_their_order(cli, release):
    header = next(
        csv.reader(io.StringIO(cli("plot", "--db", "results.db", "--raw", "--table", "csv").out))
    )
    released = list(next(iter(release.rows.values())))
    assert header[: len(released)] == released


@pytest.mark.parametrize("command", LATEST.record["flags"])
def test_flags_stay(command):
    assert (
        set(LATEST.record["flags"][command].split())
        <= build_parser(command)._option_string_actions.keys()
    )


def test_a_suite_file_means_the_same_cases(cli, release):
    rows = cli("--suite", "suite.toml", "--dry-run", "--json").rows
    assert [
        {key: row[key] for key in release.record["suite"][0]} for row in rows
    ] == release.record["suite"]


def test_the_librarys_names_and_arguments_stay():
    from trainspeed import Config
    from trainspeed.core.errors import InputError, StoreError, TrainspeedError
    from trainspeed.core.record import Run

    for public in (
        Config,
        InputError,
        Run,
        StoreError,
        TrainspeedError,
        trainspeed.load_runs,
        trainspeed.run,
    ):
        assert (
            public.__name__ in trainspeed.__all__ and getattr(trainspeed, public.__name__) is public
        )
    assert issubclass(InputError, ValueError) and issubclass(StoreError, TrainspeedError)
    parameters = list(inspect.signature(trainspeed.run).parameters)
    assert parameters[:3] == ["model", "batch_size", "input_size"] and {
        "db",
        "save",
        "python",
    } <= set(parameters)
    # A Config takes its fields by position too, so new ones go at the end.
    fields = """
    model batch_size input_size num_classes device threads mode optimizer lr clip fast precision
    channels_last cudnn_benchmark fused_optimizer rewrite compile cuda_graph procs strategy
    accumulation compression sync_bn steps warmup max_time duration repeats timeout profile
    label price_per_hour framework
    """
    assert [field.name for field in dataclasses.fields(Config)][:33] == fields.split()


@pytest.mark.slow
@in_the_latest
def test_a_program_that_follows_the_manual_runs(release):
    assert python("import runpy; runpy.run_path('program.py')").wait() == 0


@pytest.mark.parametrize(
    "file", sorted((LATEST.folder / "saved").glob("*.pt")), ids=lambda file: file.stem
)
def test_an_accelerated_model_that_was_saved_whole_loads_and_trains(file):
    import torch

    if torch.__version__ < "2.7":
        pytest.skip("the rewrites need torch 2.7")
    model, inputs, expected, changes = torch.load(file, weights_only=False)
    output = model(inputs)
    output.sum().backward()
    torch.testing.assert_close(output, expected)
    assert all(weight.grad is not None for weight in model.parameters())
    remaining = [change for change in changes if "class token" not in change]
    assert remaining and all(change in trainspeed.accelerate.explain(model) for change in remaining)
    # A model with a rewrite that has since been deleted can be accelerated and saved again.
    saved_again = io.BytesIO()
    torch.save(trainspeed.accelerate(model, checkpointing=file.stem == "vit"), saved_again)
    saved_again.seek(0)
    torch.testing.assert_close(torch.load(saved_again, weights_only=False)(inputs), model(inputs))
