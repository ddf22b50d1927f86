"""The `estimate` command, which predicts speed, memory, time and cost on any GPU."""

from __future__ import annotations

import argparse

from trainspeed.benchmark import options
from trainspeed.core.arguments import add_db, add_json, comma_separated, float_argument


def _parse_prices(text: str) -> float | dict[str, float]:
    """Parses one price, or a price for each GPU as in "4090=0.4,H100=2.5"."""
    if "=" not in text:
        return float_argument(text)
    pairs = [item.partition("=") for item in text.split(",")]
    return {name.strip(): float_argument(price) for name, _, price in pairs}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the GPUs and the training job").add_argument
    add(
        "--on",
        type=comma_separated(str),
        default=[],
        metavar="GPU,GPU",
        help="the GPUs to estimate for, such as 4090,H100 (default: about 20 common GPUs)",
    )
    add(
        "--fit",
        action="store_true",
        help="choose a batch size, checkpointing, weight dtype and optimizer that fit each GPU",
    )
    add(
        "--samples",
        type=float_argument,
        metavar="N",
        help="the number of samples in one epoch, to estimate the training time; for a number of "
        "steps, multiply it by the batch size that you give with -b",
    )
    add(
        "--tokens",
        type=float_argument,
        metavar="N",
        help="the number of tokens in one epoch, such as 50e6, instead of --samples",
    )
    add("--epochs", type=float_argument, metavar="N", help="the number of epochs (default: 1)")
    add(
        "--price-per-hour",
        dest="prices",
        type=_parse_prices,
        metavar="X",
        help="the hourly price, to estimate the cost: one for all GPUs, "
        "or one for each as in 4090=0.4,H100=2.5",
    )
    options.add_case(parser, sweeps=False)
    options.add_parallel(parser)
    add_db(parser)
    add_json(parser)


def main(args: argparse.Namespace) -> int:
    from trainspeed.benchmark.launch.launcher import Launcher
    from trainspeed.benchmark.sweeps.sweep import Entry
    from trainspeed.core import terminal
    from trainspeed.core.progress import ProgressDisplay
    from trainspeed.features.estimate import report
    from trainspeed.features.estimate.job import Job, estimate
    from trainspeed.results.store import Store

    entry = Entry.from_settings(options.one_case(args, "estimate", may_be_largest=True))
    job = Job(samples=args.samples, epochs=args.epochs, prices=args.prices, tokens=args.tokens)
    store = Store(args.db, warn=terminal.warn)
    with Launcher(debug=args.debug) as launcher, ProgressDisplay() as display:
        estimates = estimate(entry, args.on, job, store, launcher, display, fit=args.fit)
    if args.json:
        for gpu_estimate in estimates:
            terminal.print_json(gpu_estimate.row())
    else:
        report.print_estimates(estimates, job)
    return 0
