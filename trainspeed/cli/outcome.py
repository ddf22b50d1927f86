"""Save a finished run and tell the user about it."""

from __future__ import annotations

import argparse
import contextlib

from trainspeed.cli import terminal
from trainspeed.errors import StoreError, TrainspeedError
from trainspeed.record import Run
from trainspeed.report import advice, card, standing, words
from trainspeed.results import neighbours
from trainspeed.results.store import Store


class Outcome:
    """Collects the exit status over all the runs of a command."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.store = Store(args.db, warn=terminal.warn)
        self.saves, self.as_json = not args.no_save, args.json
        self.exit_status, self._store_works = 0, True
        if self.saves:
            self.store.check_destination()

    def save(self, run: Run) -> str:
        """Returns where the run went."""
        if run.status != "ok":
            self.exit_status = 1
        if not self.saves:
            return "no (--no-save)"
        try:
            file = self.store.save(run)
        except StoreError as error:
            terminal.error(str(error))
            self.exit_status, self._store_works = 1, False
            return "not in the database; see the error above"
        return f"{run.id} in {terminal.shown(self.store.path)} and {terminal.shown(file.parent)}"

    def report(self, run: Run) -> None:
        place = self.save(run)
        if self.as_json:
            terminal.print_json(run.row())
            for name, text in advice.warnings(run):
                terminal.warn(f"{name}: {text}")
        else:
            terminal.say(f"{words.case(run.row())}, on {run.device}", "bold")
            status = [] if run.status == "ok" else [("Status", run.status)]
            terminal.print_pairs([*status, *card.lines(run), ("Saved", place)])
            terminal.print_pairs([("Warning", f"{n}: {text}") for n, text in advice.warnings(run)], "yellow")
            self._compare(run)
        if run.error:
            terminal.error(run.error)

    def _compare(self, run: Run) -> None:
        if run.status == "ok" and self._store_works:
            with contextlib.suppress(TrainspeedError):  # With --no-save there may be no database.
                terminal.print_pairs(standing.lines(run, neighbours.find(run, self.store)), "green")
