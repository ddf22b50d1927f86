"""`watch`: run a training script as `python` would, and say where its time went."""

from __future__ import annotations

import argparse
import hashlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainspeed import __version__, paths, watch_messages
from trainspeed.cli import options
from trainspeed.cli.commands.plot import PICTURES
from trainspeed.errors import InputError
from trainspeed.spec.config import Config, option
from trainspeed.spec.switches import SCRIPT_CHANGES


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
    add = parser.add_argument_group("speeding it up").add_argument
    add("--fast", dest="is_fast", action="store_true", help="try changes while it trains, and keep those that pay")
    for name, label in SCRIPT_CHANGES.items():
        add(
            option(f"no_{name}"),
            dest="left_out",
            action="append_const",
            const=name,
            help=f"with --fast, leave out {label}",
        )
    options.add_output(parser)


def _decisions(command: list[str], args: argparse.Namespace) -> str:
    """Where --fast keeps what it finds. An edit of the script, or another argument, makes it decide anew."""
    text = Path(command[0]).read_bytes() if os.path.isfile(command[0]) else b""
    asked = repr([os.getcwd(), command, sorted(args.left_out or []), args.steps, args.max_time, __version__])
    return str(paths.cache_folder() / "decisions" / hashlib.sha256(text + asked.encode()).hexdigest()[:16])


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
    if args.left_out and not args.is_fast:
        raise InputError(f"{option(f'no_{args.left_out[0]}')} needs --fast; without it, `watch` changes nothing.")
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
    asked = watch_messages.Watching(None, args.steps, args.max_time)
    if args.is_fast:
        asked = replace(
            asked, is_fast=True, left_out=frozenset(args.left_out or ()), decisions=_decisions(command, args)
        )
    return script.run([python, *command], asked, report)
