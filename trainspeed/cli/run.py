"""The default command: measure a case."""

from __future__ import annotations

import argparse

from trainspeed import registry
from trainspeed.cli import options
from trainspeed.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_case(parser)
    options.add_timing(parser)
    options.add_output(parser)


def main(args: argparse.Namespace) -> int:
    config = Config(**options.settings(args))
    registry.resolve(config.model)

    # Imported late, so that a refused argument is refused at once.
    from trainspeed.cli.outcome import Outcome
    from trainspeed.cli.progress import ProgressDisplay
    from trainspeed.jobs.measurement import measure
    from trainspeed.jobs.workers import Launcher

    outcome = Outcome(args)
    with Launcher(debug=args.debug) as launcher, ProgressDisplay() as display:
        run = measure(config, launcher, display)
    outcome.report(run)
    return outcome.exit_status
