"""`watch`: run a training script as `python` would, and say where its time went."""

from __future__ import annotations

import argparse
import os
from functools import partial
from pathlib import Path

from trainspeed import watch_messages
from trainspeed.cli import options
from trainspeed.cli.commands.plot import PICTURES
from trainspeed.errors import InputError
from trainspeed.spec.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [its arguments]"
    add = parser.add_argument
    add("script", nargs=argparse.REMAINDER, help="the script, and all that follows is its own")
    add("-m", "--module", nargs=argparse.REMAINDER, help="a module, as for python -m")
    add("-b", "--batch-size", type=options.whole, metavar="N", help="the samples of one step on one device, if asked")
    add("--steps", type=options.whole, metavar="N", help="end the script after N updates")
    add("--max-time", type=options.real, metavar="S", help="end the script S seconds after its first update")
    add("--python", metavar="PATH", help="its interpreter (default: this one)")
    add("--out", type=Path, metavar="FILE", help="also draw the chart, as `plot.py --run` does")
    options.add_output(parser)


def _command(args: argparse.Namespace) -> list[str]:
    if args.module:
        return ["-m", *args.module, *args.script]
    command = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not command:
        raise InputError("Name the script to watch, as in `watch train.py --its --arguments`.")
    if not os.path.exists(command[0]):
        hint = "Leave `python` out; --python names another" if command[0].startswith("python") else "Check the path"
        if command[0] == "torchrun":
            hint = "Write `watch -m torch.distributed.run` in its place"
        raise InputError(f"There is no script {command[0]}. {hint}.")
    return command


def main(args: argparse.Namespace) -> int:
    command, config = _command(args), Config(**options.settings(args))
    if args.out and (args.out.suffix.casefold() not in PICTURES or not args.out.parent.is_dir()):
        raise InputError(
            f"--out {args.out} must name a file in an existing folder, and end in {' or '.join(PICTURES)}."
        )

    from trainspeed.cli.output import watching
    from trainspeed.cli.output.outcome import Outcome
    from trainspeed.jobs.watch import run_record, script

    Outcome(args)  # refuses a bad --db before the script starts
    python = script.interpreter(args.python)
    report = partial(watching.report, args, config, run_record.identity(command), python)
    return script.run([python, *command], watch_messages.Watching(None, args.steps, args.max_time), report)
