"""`plot`: charts of the stored results."""

from __future__ import annotations

import argparse
from pathlib import Path

from trainspeed.cli import options
from trainspeed.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compare", action="store_true", help="devices side by side, per model")
    parser.add_argument("--out", type=Path, default=Path("compare.png"), metavar="FILE")
    options.add_db(parser)


def main(args: argparse.Namespace) -> int:
    from trainspeed.report import compare
    from trainspeed.results.pooling import pool
    from trainspeed.results.store import Store

    pools = pool(Store(args.db).rows())
    if not pools:
        raise InputError("The database has no finished runs; make one first.")
    compare.draw(pools, args.out)
    print(args.out)
    return 0
