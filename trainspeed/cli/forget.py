"""`forget`: remove local runs from the database and from their folder."""

from __future__ import annotations

import argparse

from trainspeed.cli import options
from trainspeed.report import words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID", help="a run's id, or enough of its beginning")
    options.add_db(parser)
    options.add_json(parser)


def main(args: argparse.Namespace) -> int:
    from trainspeed.cli import terminal
    from trainspeed.results import selection
    from trainspeed.results.store import Store

    store = Store(args.db, warn=terminal.warn)
    with store.open() as db:
        rows = db.rows({"id": [selection.find_id(db, prefix) for prefix in args.ids]})
    store.forget({row["id"] for row in rows})
    for row in rows:
        if args.json:
            terminal.print_json(row)
        else:
            terminal.say(f"Forgot {row['id']}: {words.case(row)}, on {row['device']}")
    return 0
