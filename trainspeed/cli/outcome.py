"""Save a finished run and tell the user about it."""

from __future__ import annotations

import argparse
from pathlib import Path

from trainspeed.cli import terminal
from trainspeed.errors import StoreError
from trainspeed.record import Run
from trainspeed.report import advice, card, words
from trainspeed.results.store import Store


def shown(path: Path) -> str:
    """Relative where that is shorter."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


class Outcome:
    """Collects the exit status over all the runs of a command."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.store = Store(args.db, warn=terminal.warn)
        self.saves, self.as_json = not args.no_save, args.json
        self.exit_status = 0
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
            self.exit_status = 1
            return "not in the database; see the error above"
        return f"{run.id} in {shown(self.store.path)} and {shown(file.parent)}"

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
        if run.error:
            terminal.error(run.error)
