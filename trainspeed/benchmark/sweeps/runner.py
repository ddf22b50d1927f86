"""Runs the cases of a sweep one after another, and saves and reports each as it ends."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trainspeed.benchmark import model_case
from trainspeed.benchmark.launch.launcher import Launcher
from trainspeed.benchmark.report import advice, run_summary
from trainspeed.benchmark.report.outcome import RunReporter
from trainspeed.benchmark.sweeps import membership, standing, sweep, sweep_table
from trainspeed.benchmark.sweeps.resume import finished_rows
from trainspeed.core import case_names, command_line, paths, registry, terminal, units
from trainspeed.core.config import LARGEST_BATCH
from trainspeed.core.errors import InputError, TrainspeedError
from trainspeed.core.names import printable
from trainspeed.core.progress import ProgressDisplay
from trainspeed.core.record import Row, Run
from trainspeed.results import labels

# --dry-run lists these settings only for the cases that use them.
OPTIONAL_SETTINGS = ("set", "lora", "weight_dtype", "checkpointing", "memory_limit")
# --dry-run lists these too. A case's name shows them as they are written on the command line.
SETTINGS_SHOWN_AS_OPTIONS = ("optimizer", "clip", "accumulation", "procs", "strategy")
CHART_FILE = Path("compare.png")


class SweepRunner:
    """Runs or lists the cases of a sweep. A case that cannot run does not stop the others."""

    def __init__(
        self,
        cases: Sequence[sweep.Entry],
        launcher: Launcher,
        display: ProgressDisplay,
        reporter: RunReporter,
    ) -> None:
        self.pending = list(cases)
        self.launcher = launcher
        self.display = display
        self.reporter = reporter
        # The stored results of the cases that --resume skipped.
        self.resumed_rows: list[Row] = []

    def skip_finished(self) -> None:
        """Removes the pending cases that this machine has already measured."""
        finished = finished_rows(self.pending, self.reporter.store, self.launcher, self.display)
        self.display.clear()
        all_cases = units.count(len(self.pending), "case")
        terminal.note(f"Skipping {len(finished)} of {all_cases}, already measured on this machine.")
        self.resumed_rows = list(finished.values())
        self.pending = [case for case in self.pending if case not in finished]
        if any(row["status"] != "ok" for row in self.resumed_rows):
            self.reporter.exit_status = 1

    def list_cases(self) -> None:
        """Prints the cases that would run, without running them."""
        case_count = 0
        for case, _ in self._try_each(lambda case: model_case.check(case.config)):
            case_count += 1
            if self.reporter.as_json:
                terminal.print_json(_listed_settings(case))
            else:
                terminal.say(_case_name(case))
        terminal.note(f"{units.count(case_count, 'case')} would run.")

    def run(self, with_chart: bool = False) -> None:
        """Measures the pending cases, and then prints a summary of the whole sweep.

        With `with_chart`, the summary ends with a chart and the command that sends the results.
        """
        runs: list[Run] = []
        earlier_rows = membership.latest_of_each_case(self.resumed_rows)
        start_times: list[float] = []
        self.display.is_terse = True

        def run_case(case: sweep.Entry) -> Run:
            start_times.append(time.monotonic())
            counter = self._format_counter(len(start_times), start_times)
            self.display.title = f"{counter} {_case_name(case)}"
            return sweep.run_case(case, self.launcher, self.display)

        try:
            for _, run in self._try_each(run_case):
                run = membership.with_earlier_runs(run, earlier_rows)
                earlier_rows = membership.latest_of_each_case([*earlier_rows, run.row()])
                runs.append(run)
                counter = self._format_counter(len(start_times), [*start_times, time.monotonic()])
                self.reporter.report_briefly(run, counter)
        except KeyboardInterrupt:
            self.display.clear()
            if runs and self.reporter.saver.is_on:
                saved = units.count(len(runs), "run")
                terminal.note(f"Saved {saved}; add --resume to continue from here.")
            raise
        if not self.reporter.as_json:
            self._print_summary(runs)
            if with_chart and earlier_rows and self.reporter.has_saved_all:
                self._print_chart_and_next_step(earlier_rows)

    def _try_each(
        self, work: Callable[[sweep.Entry], sweep.Result]
    ) -> Iterator[tuple[sweep.Entry, sweep.Result]]:
        """Yields each pending case with the result of `work`, and reports those that cannot run."""
        for case, result in sweep.attempts(self.pending, work):
            self.display.clear()
            if isinstance(result, InputError):
                terminal.error(f"Left out {_case_name(case)}: {result}")
                self.reporter.exit_status = 1
            else:
                yield case, result

    def _format_counter(self, case_number: int, timestamps: list[float]) -> str:
        """Returns a counter with the estimated time left, such as "[2/5, 0:30 left]".

        `timestamps` holds the start of the sweep, and then the end of each finished case. The
        start of one case serves as the end of the case before it.
        """
        total = len(self.pending)
        done = len(timestamps) - 1
        if not 0 < done < total:
            return f"[{case_number}/{total}]"
        if done == 1:
            seconds_per_case = timestamps[1] - timestamps[0]
        else:
            # The first case is left out, because its time includes the framework's import.
            seconds_per_case = (timestamps[-1] - timestamps[1]) / (done - 1)
        time_left = units.minutes_and_seconds(seconds_per_case * (total - done))
        return f"[{case_number}/{total}, {time_left} left]"

    def _print_summary(self, runs: list[Run]) -> None:
        rows = self.resumed_rows + [run.row() for run in runs]
        terminal.print_table(*sweep_table.results_table(rows))
        for run in runs:
            if run.details.get("profile"):
                terminal.say(labels.case(run.row()), "bold")
                terminal.print_pairs(run_summary.diagnosis_lines(run))
        _print_warnings(runs)
        if runs and self.reporter.has_saved_all:
            database = paths.display_path(self.reporter.store.path)
            terminal.say(f"Saved {units.count(len(runs), 'run')} in {database}.")
        if rows and self.reporter.has_saved_all:
            command = sweep_table.export_command(rows, self.reporter.db_option)
            terminal.say(f"To export the saved results of these models as a table: {command}")
            command = sweep_table.chart_command(rows, self.reporter.db_option)
            terminal.say(f"To draw them: {command}")
        elif rows:
            terminal.say("To export a sweep's results without saving them, add --json.")
        self._print_device_comparison(runs)

    def _print_device_comparison(self, runs: list[Run]) -> None:
        """Prints how this device compares with results and estimates from outside this sweep."""
        if self.resumed_rows:
            runs = self.reporter.store.runs({"id": [row["id"] for row in self.resumed_rows]}) + runs
        sweep_ids = {run.id for run in runs}
        runs = [run for run in runs if run.status == "ok"]
        rivals = standing.measured_rivals(
            [(run, self.reporter.nearest(run, sweep_ids)) for run in runs]
        )
        if gpu_rows := [run.row() for run in runs if run.device_type != "cpu"]:
            rivals += standing.estimated_rivals(gpu_rows, self.reporter.stored_rows())
        if not rivals:
            return
        terminal.say()
        terminal.print_table(*standing.table(rivals))
        devices = {labels.device(run.row()) for run in runs}
        if len(devices) == 1 and (place := standing.place(devices.pop(), rivals)):
            terminal.say()
            terminal.say(place, "bold")

    def _print_chart_and_next_step(self, rows: Sequence[Row]) -> None:
        from trainspeed.features.plot import views

        try:
            views.save_chart_of_runs(self.reporter.store, [row["id"] for row in rows], CHART_FILE)
        except (OSError, TrainspeedError) as error:
            # The runs are saved, so the sweep has not failed.
            terminal.warn(f"Could not write {CHART_FILE}: {error}")
        else:
            terminal.say(f"The chart is in {CHART_FILE}.")
        command = "python TrainingBenchmark.py submit" if paths.IN_CHECKOUT else "trainspeed submit"
        if self.reporter.db_option:
            command += f" {command_line.options({'db': self.reporter.db_option})}"
        terminal.say(f"To send your results to the shared database: {command}")


def _print_warnings(runs: list[Run]) -> None:
    """Prints each kind of warning once, with the advice for the first run that has it."""
    warnings: dict[str, str] = {}
    for run in runs:
        for name, text in advice.warnings(run):
            if name not in warnings:
                warnings[name] = f"{name}, first seen in {case_names.title(run.row())}: {text}"
    terminal.print_pairs([("Warning", text) for text in warnings.values()], "yellow")


def _listed_settings(case: sweep.Entry) -> dict[str, object]:
    """Returns the settings that identify a case, as `--dry-run --json` prints them."""
    config = case.config
    model = registry.resolve(config.model)
    default_precision = "fast" if config.fast else "stock"
    settings: dict[str, object] = {
        "model": model.name,
        "batch_size": LARGEST_BATCH if case.wants_largest else config.batch_size,
        "input_size": config.input_size or model.size,
        "mode": config.mode,
        "precision": config.precision or default_precision,
    }
    for name in (*OPTIONAL_SETTINGS, *SETTINGS_SHOWN_AS_OPTIONS):
        if value := getattr(config, name):
            settings[name] = value
    return settings


def _case_name(case: sweep.Entry) -> str:
    """Returns a one-line name, such as "VGG16, batch 8, 224 px, train, stock"."""
    config = case.config
    settings = _listed_settings(case)
    parts = [case_names.title(settings)]
    if build_options := labels.model_changes({"model_args": config.set, "lora": config.lora}):
        parts.append(build_options)
    parts.append(f"{config.mode}, {settings['precision']}")
    if config.weight_dtype:
        parts.append(f"{config.weight_dtype} weights")
    if config.checkpointing:
        parts.append("checkpointing")
    if config.memory_limit:
        parts.append(f"within {config.memory_limit:g} GiB")
    options = {name: settings[name] for name in SETTINGS_SHOWN_AS_OPTIONS if name in settings}
    if options:
        parts.append(command_line.options(options))
    return printable(", ".join(parts))
