"""`watch`: run a training script as `python` would, and say where its time went."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trainspeed import units, watch_messages
from trainspeed.cli import options
from trainspeed.cli.commands.plot import PICTURES
from trainspeed.errors import InputError
from trainspeed.jobs.observer import Observer
from trainspeed.report import labels
from trainspeed.spec.config import Config

NEVER_STEPPED = (
    "trainspeed saw no update by a torch.optim optimizer, so there is nothing to report. "
    "The script may have ended before training, or may update its weights by other means."
)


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


class _Lines(Observer):
    def notice(self, text: str) -> None:
        from trainspeed.cli.output import terminal

        terminal.note(text)


def _report(
    args: argparse.Namespace, config: Config, names: dict[str, str], folder: Path, is_running: Callable[[], bool]
) -> None:
    """On standard error, so that the script's own output stays as it is. Only --json goes to standard output."""
    from trainspeed.cli.output import terminal
    from trainspeed.cli.output.outcome import Outcome
    from trainspeed.jobs.watch import reporter
    from trainspeed.report.text import advice, run_summary, watch_advice

    watched = reporter.follow(folder, is_running, _Lines())
    if watched.fault:
        terminal.warn(f"trainspeed stopped watching early, and the script went on: {watched.fault}.")
    if not (watched.timeline and watched.script):
        return terminal.warn(NEVER_STEPPED)
    if not watched.timeline.steady():
        return terminal.warn(
            f"trainspeed saw {units.count(watched.timeline.steps, 'update')}, too few for a step time."
        )
    run = reporter.as_run(watched, names, config, args.batch_size)
    place, pieces = Outcome(args).save(run), watch_advice.advise(run, watched.script)
    if args.json:
        terminal.print_json(run.row() | {"wall_s": run.details["wall_s"], "advice": [piece.row() for piece in pieces]})
    with contextlib.redirect_stdout(sys.stderr):
        terminal.say()
        terminal.say(
            labels.describe(run.row(), ["model", "batch", "accumulation", "devices", "recipe"]) + f", on {run.device}",
            "bold",
        )
        chart = [("Chart", f"python plot.py --run {run.id[:8]}" + (" with the same --db" if args.db else ""))]
        terminal.print_pairs([*run_summary.lines(run), ("Saved", place), *([] if args.no_save or args.out else chart)])
        terminal.print_pairs([("Warning", f"{name}: {text}") for name, text in advice.of_watched(run)], "yellow")
        for number, piece in enumerate(pieces, 1):
            terminal.print_pairs(
                [(f"Advice {number}", piece.text), *([("", piece.place)] if piece.place else [])], "green"
            )
        if args.out:
            from trainspeed.report.charts import canvas
            from trainspeed.report.charts import watched as watched_chart

            with canvas.styled():
                watched_chart.chart(run).save(args.out)
            terminal.say(f"Wrote {args.out}")
    return None


def main(args: argparse.Namespace) -> int:
    command, config = _command(args), Config(**options.settings(args))
    if args.out and (args.out.suffix.casefold() not in PICTURES or not args.out.parent.is_dir()):
        raise InputError(
            f"--out {args.out} must name a file in an existing folder, and end in {' or '.join(PICTURES)}."
        )

    from trainspeed.cli.output.outcome import Outcome
    from trainspeed.jobs.watch import reporter, script

    Outcome(args)  # refuses a bad --db before the script starts
    report = partial(_report, args, config, reporter.identity(command))
    return script.run(
        [script.interpreter(args.python), *command], watch_messages.Watching(None, args.steps, args.max_time), report
    )
