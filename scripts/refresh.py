"""Rebuild the generated files that are tracked. For maintainers.

python scripts/refresh.py counts                       after a change to the registry
python scripts/refresh.py database                     before a release
python scripts/refresh.py publish --credit TEXT FILE   add someone's published figures
"""

from __future__ import annotations

import argparse
import csv
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from trainspeed import Config, paths
from trainspeed.compare import reference
from trainspeed.jobs.counting import count_models
from trainspeed.jobs.launch.workers import Launcher
from trainspeed.names import slug
from trainspeed.record import Run
from trainspeed.results import database, importers, runfile
from trainspeed.results.intake import Ledger
from trainspeed.results.syncing import TRACKED_SOURCES, files_in
from trainspeed.spec import registry

RESULTS = paths.SHIPPED / "results"


def tracked_runs() -> list[Run]:
    files = sorted(Path(*file) for source in TRACKED_SOURCES for file in files_in(RESULTS / source))
    return [runfile.read(file) for file in files]


def counts(_: argparse.Namespace) -> None:
    cases = [(name, size) for name, m in registry.registered().items() for size in sorted({32, m.size or 32, 448})]
    with Launcher() as launcher:
        ten, eleven = (list(count_models([Config(n, 2, s, k) for n, s in cases], launcher)) for k in (10, 11))
    with open(reference.COUNTS_FILE, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["model", "input_size", "params", "macs", "params_per_class", "macs_per_class"])
        for case, a, b in zip(cases, ten, eleven, strict=True):
            if "error" not in a:
                writer.writerow([*case, a["params"], a["macs"], b["params"] - a["params"], b["macs"] - a["macs"]])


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
    tasks.add_parser("counts").set_defaults(task=counts)
    tasks.add_parser("database").set_defaults(task=rebuild_database)
    publishing = tasks.add_parser("publish")
    publishing.add_argument("file", type=Path)
    publishing.add_argument("--credit", required=True)
    publishing.add_argument("--label")
    publishing.set_defaults(task=publish)
    arguments = parser.parse_args()
    arguments.task(arguments)
