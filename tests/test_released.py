"""What users stored with a release, and what they wrote against it, keeps working.

`scripts/pin_release.py` made each folder `released/format-N` by running the released commit. Never edit them.
"""

import csv
import dataclasses
import inspect
import io
import json
import shlex
import shutil

import pytest
from helpers import ROOT, assert_lines_train

import trainspeed
from trainspeed.cli.main import build_parser
from trainspeed.record import comparison_key

DATA = ROOT / "tests" / "data"
RELEASE = ROOT / "tests" / "released" / "format-1"
RECORD = json.loads((RELEASE / "record.json").read_text("utf-8"))
ROWS = {row["id"]: row for row in map(json.loads, (RELEASE / "rows.jsonl").read_text("utf-8").splitlines())}


@pytest.fixture(autouse=True)
def released(tmp_path):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)


def as_released(rows):
    """Without the columns that came later."""
    return {row["id"]: {name: row[name] for name in ROWS[row["id"]]} for row in rows}


@pytest.mark.parametrize("lost", [None, "results.db", "results.db.runs"])
def test_every_run_opens_whole(cli, tmp_path, lost):
    if lost:
        (tmp_path / lost).rename("elsewhere")
    result = cli("plot", "--db", "results.db", "--raw", "--json")
    assert as_released(result.rows) == ROWS and result.err == ""
    files = [json.loads(file.read_text("utf-8")) for file in (RELEASE / "results.db.runs").iterdir()]
    runs = trainspeed.load_runs("results.db")
    assert {run.id: run.document() for run in runs} == {document["id"]: document for document in files}
    assert all(run.content_id() == run.id for run in runs)


@pytest.mark.parametrize("source", ["results.db", "results.db.runs", "rows.jsonl"])
def test_what_it_wrote_imports_with_the_same_ids(cli, source):
    assert {row["id"] for row in cli("import", source, "--json").rows} == ROWS.keys()


def test_other_tools_figures_get_the_ids_that_they_had(cli):
    files = ["table.md", "scaling.csv", "speed-stats.txt", *(path.name for path in DATA.glob("bench*.csv"))]
    rows = cli("import", *(DATA / name for name in files), "--json").rows
    assert len(rows) == 15 and as_released(rows).items() <= ROWS.items()


def test_pools_and_labels_stay(cli):
    pools = [row["run_ids"] for row in cli("plot", "--db", "results.db", "--json").rows]
    assert sorted(pools) == sorted(RECORD["pools"])
    lines = [line.split("|") for line in cli("plot", "--db", "results.db", "--raw", "--table", "md").out.splitlines()]
    added = lines[0].index(" Tokens/s ")
    table = "".join("|".join(cells[:added] + cells[added + 1 :]) + "\n" for cells in lines)
    assert table == (RELEASE / "table.md").read_text("utf-8")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.compiler] if n == "fast" else []) for n in RECORD["measured"]]
)
def test_a_new_run_of_the_same_case_joins_the_old_pool(cli, name):
    """These cases also use every hook of a model file."""
    arguments, old_id, keys = RECORD["measured"][name]
    new, old = cli(*shlex.split(arguments), "--db", "results.db", "--json").row, ROWS[old_id]
    assert set(keys.split()) <= new.keys()
    same = ("status", "lr", "params", "macs", "label", "price_per_hour", "backend", "side", "error")
    if name == "hooks":  # The release missed its one product, which is with a vector.
        old = old | {"macs": 300}
    assert [new[column] for column in same] == [old[column] for column in same]
    stored = {run.id: run.row() for run in trainspeed.load_runs("results.db")}
    that_machine = {column: old[column] for column in ("device", "framework_version")}
    assert comparison_key(stored[new["id"]] | that_machine) == comparison_key(stored[old_id])


@pytest.mark.parametrize("arguments", RECORD["keys"])
def test_json_keys_stay(cli, arguments):
    assert set(RECORD["keys"][arguments].split()) <= cli(*shlex.split(arguments), "--json").rows[-1].keys()


def test_an_export_keeps_its_columns_in_their_order(cli):
    header = next(csv.reader(io.StringIO(cli("plot", "--db", "results.db", "--raw", "--table", "csv").out)))
    released = list(next(iter(ROWS.values())))
    assert header[: len(released)] == released


@pytest.mark.parametrize("command", RECORD["flags"])
def test_flags_stay(command):
    assert set(RECORD["flags"][command].split()) <= build_parser(command)._option_string_actions.keys()


def test_a_suite_file_means_the_same_cases(cli):
    rows = cli("--suite", "suite.toml", "--dry-run", "--json").rows
    assert [{key: row[key] for key in RECORD["suite"][0]} for row in rows] == RECORD["suite"]


def test_the_librarys_names_and_arguments_stay():
    from trainspeed.config import Config
    from trainspeed.errors import InputError, StoreError, TrainspeedError
    from trainspeed.record import Run

    for public in (Config, InputError, Run, StoreError, TrainspeedError, trainspeed.load_runs, trainspeed.run):
        assert public.__name__ in trainspeed.__all__ and getattr(trainspeed, public.__name__) is public
    assert issubclass(InputError, ValueError) and issubclass(StoreError, TrainspeedError)
    parameters = list(inspect.signature(trainspeed.run).parameters)
    assert parameters[:3] == ["model", "batch_size", "input_size"] and {"db", "save", "python"} <= set(parameters)
    # A Config takes its fields by position too, so new ones go at the end.
    fields = """model batch_size input_size num_classes device threads mode optimizer lr clip fast precision
    channels_last cudnn_benchmark fused_optimizer rewrite compile cuda_graph procs strategy accumulation compression
    sync_bn steps warmup max_time duration repeats timeout profile label price_per_hour framework"""
    assert [field.name for field in dataclasses.fields(Config)][:33] == fields.split()


def test_the_lines_that_tune_printed_still_run():
    assert_lines_train("""
from trainspeed.measure.rewrites import compiler_options, rewrite
model = rewrite(model)
assert "forward" in vars(model[0]) and compiler_options(model) == {}

def step(inputs, targets):
    optimizer.zero_grad()
    loss = loss_fn(model(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss.detach()
""")
