"""Rebuild the generated files that are tracked. For maintainers.

python scripts/refresh.py counts [NAME ...]            after a change to the registry
python scripts/refresh.py database                     before a release
python scripts/refresh.py publish --credit TEXT FILE   add someone's published figures
"""

from __future__ import annotations

import argparse
import csv
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from trainspeed import Config, paths
from trainspeed.compare import reference
from trainspeed.jobs.launch.launcher import Launcher
from trainspeed.jobs.measuring.counting import count_models
from trainspeed.jobs.measuring.model_case import inspection
from trainspeed.names import slug
from trainspeed.protocol import FindFootprint
from trainspeed.record import Run
from trainspeed.results import database, importers, runfile
from trainspeed.results.intake import Ledger
from trainspeed.results.syncing import TRACKED_SOURCES, files_in
from trainspeed.spec import registry

RESULTS = paths.SHIPPED / "results"


def tracked_runs() -> list[Run]:
    files = sorted(Path(*file) for source in TRACKED_SOURCES for file in files_in(RESULTS / source))
    return [runfile.read(file) for file in files]


def _update(file: Path, names: list[str], rows: list[dict[str, Any]]) -> None:
    """Replaces these models' rows, and keeps the registry's order."""
    order = list(registry.registered())
    kept = csv.DictReader(file.read_text("utf-8").splitlines() if file.exists() else [])
    rows = [*(row for row in kept if row["model"] in order and row["model"] not in names), *rows]
    with open(file, "w", encoding="utf-8", newline="") as out:
        writer = csv.DictWriter(out, list(rows[-1]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: order.index(row["model"])))


def _counts(names: list[str], launcher: Launcher) -> list[dict[str, Any]]:
    cases = [(name, size) for name in names for size in sorted({32, registry.resolve(name).size or 32, 448})]
    ten, eleven = (list(count_models([Config(n, 2, s, k) for n, s in cases], launcher)) for k in (10, 11))
    return [
        {column: a[column] for column in ("model", "input_size", "params", "macs")}
        | {"params_per_class": b["params"] - a["params"], "macs_per_class": b["macs"] - a["macs"]}
        for a, b in zip(ten, eleven, strict=True)
        if "error" not in a
    ]


def _footprints(names: list[str], launcher: Launcher) -> list[dict[str, Any]]:
    with launcher.start(Config.timeout) as worker:
        return [
            reference.footprint_row(
                name, autocast, worker.call(FindFootprint(inspection(Config(name, device="cpu")), autocast))
            )
            for name in names
            for autocast in (False, True)
        ]


def counts(args: argparse.Namespace) -> None:
    names = [registry.resolve(name).name for name in args.names] or list(registry.registered())
    with Launcher() as launcher:
        _update(reference.COUNTS_FILE, names, _counts(names, launcher))
        _update(reference.FOOTPRINTS_FILE, names, _footprints(names, launcher))


def rebuild_database(_: argparse.Namespace) -> None:
    """From nothing: the free pages of a used file would still hold its owner's local runs."""
    runs, fresh = tracked_runs(), paths.SHIPPED / "results.db.new"
    fresh.unlink(missing_ok=True)
    with database.connect(fresh) as db, db.writing():
        db.put(runs)
    fresh.replace(paths.SHIPPED / "results.db")
    print(f"results.db holds {len(runs)} runs. Commit it before any other command adds local runs to it.")


def publish(args: argparse.Namespace) -> None:
    ledger = Ledger(run.row() for run in tracked_runs())
    runs = ledger.admit(importers.read_runs(args.file), source="published", credit=args.credit, label=args.label)
    for run in runs:
        runfile.write(run, RESULTS / "published" / slug(args.file.stem))
    print(f"Published {len(runs)} figures.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks = parser.add_subparsers(required=True)
    counting = tasks.add_parser("counts")
    counting.add_argument("names", nargs="*", help="default: every model")
    counting.set_defaults(task=counts)
    tasks.add_parser("database").set_defaults(task=rebuild_database)
    publishing = tasks.add_parser("publish")
    publishing.add_argument("file", type=Path)
    publishing.add_argument("--credit", required=True)
    publishing.add_argument("--label")
    publishing.set_defaults(task=publish)
    arguments = parser.parse_args()
    arguments.task(arguments)
