"""Formats the summary of one run, as pairs of a label and a text.

A pair with an empty label continues the one above it. A "watched" run is one that the `watch`
command measured in a user's own training script.
"""

from __future__ import annotations

from collections.abc import Iterator

from trainspeed.benchmark.report import advice
from trainspeed.core import registry, units
from trainspeed.core.precisions import matmul_precision
from trainspeed.core.record import BENCHMARK_METHOD, WATCHED_METHOD, Run
from trainspeed.core.units import count, duration, memory, number
from trainspeed.gpus import specs
from trainspeed.results.groups import throughput_interval

CPU_IS_THE_LIMIT = "the device, which is the CPU"
# These stored names of kernel kinds are shown in PyTorch's words.
KERNEL_KIND_LABELS = {"normalisation": "normalization", "matrix product": "matmul"}
MAX_KERNEL_KINDS = 6
MAX_KERNEL_NAME_LENGTH = 48
# An activity is listed if it took at least this share of the wall time.
MIN_WALL_TIME_SHARE = 0.005
# The throughput including pauses is shown if it is below this share of the steady throughput.
NOTABLE_PAUSES_RATIO = 0.98
STOP_REASONS = {
    "converged": "stopped once the interval was within ±1%",
    "max_time": "stopped at --max-time",
    "steps": "set by --steps",
    "duration": "set by --duration",
    "interrupted": "cut short by Ctrl-C or a signal",
}
WATCHED_STOP_REASONS = {
    "script": "until the training ended",
    "steps": "--steps ended the script early",
    "max_time": "--max-time ended the script early",
    "interrupted": "until Ctrl-C ended the script",
    "error": "until the script failed",
    "oom": "until the script ran out of memory",
    "killed": "until the script was killed or crashed",
    "fault": "until watching failed",
}


def lines(run: Run) -> Iterator[tuple[str, str]]:
    """Yields the whole summary, leaving out what the run did not measure."""
    if run.status == "ok":
        yield from _speed_lines(run)
        yield from _sampling_lines(run)
    yield from _model_lines(run)
    yield from _resource_lines(run)
    yield from _rank_lines(run)
    yield from _wall_time_lines(run)
    yield from diagnosis_lines(run)
    if run.first_loss is not None and run.final_loss is not None:
        evidence = "weights changed"
        if run.details.get("trained_share"):
            evidence = "gradients flowed, weights changed"
        yield "Trained", f"yes: {evidence}, loss {run.first_loss:.3g} to {run.final_loss:.3g}"


def _speed_lines(run: Run) -> Iterator[tuple[str, str]]:
    yield "Step time", _format_step_time(run)
    yield "Throughput", _format_throughput(run)
    if padding_share := run.details.get("padding_share"):
        yield "Padding", f"{padding_share:.0%} of all positions (not counted in tokens/s)"
    overall = run.details.get("overall_throughput", run.throughput)
    if run.throughput and overall < NOTABLE_PAUSES_RATIO * run.throughput:
        speed = f"{number(overall, digits=4)} {units.throughput_unit([run.row()])}"
        yield "With pauses", f"{speed} from the first step to the last"
    early_s = run.early_step_time_s
    late_s = run.sustained_step_time_s
    if run.stop_reason == "duration" and early_s and late_s:
        times = f"{duration(late_s)} in the last third, {duration(early_s)} at the start"
        yield "Sustained", f"{times} ({late_s / early_s - 1:+.1%})"


def _format_step_time(run: Run) -> str:
    assert run.step_time_s
    text = duration(run.step_time_s)
    if not (run.ci_low_s and run.ci_high_s):
        return text
    scope = f"between {run.repeats} processes" if (run.repeats or 1) > 1 else "within one process"
    return f"{text}  (95%: {duration(run.ci_low_s)} to {duration(run.ci_high_s)}, {scope})"


def _format_throughput(run: Run) -> str:
    if not run.throughput:
        return _format_step_rate(run)
    row = run.row()
    text = units.speed(row)
    if run.ci_low_s and run.ci_high_s:
        low, high = run.details.get("tokens_interval") or throughput_interval(units.in_tokens(row))
        text += f"  ({number(low, digits=4)} to {number(high, digits=4)})"
    if registry.is_diffusion(run.model):
        return f"{text}; {number(run.samples_per_step / run.throughput)} s per step"
    if run.tokens_per_s:
        return f"{text}; {number(run.throughput, digits=4)} {units.throughput_unit([row])}"
    return text


def _format_step_rate(run: Run) -> str:
    """Returns the speed of a watched script whose batch size is unknown."""
    assert run.step_time_s
    text = f"{number(1 / run.step_time_s, digits=4)} steps/s"
    if run.tokens_per_s:
        text = f"{number(run.tokens_per_s, digits=4)} tokens/s; {text}"
    reason = run.details.get("why_no_batch", "its batch size is unknown")
    return f"{text}. For samples/s, use `watch -b N`: {reason}"


def _sampling_lines(run: Run) -> Iterator[tuple[str, str]]:
    assert run.steps
    sampled = f"{count(run.steps, 'step')} in {count(len(run.samples), 'block')}"
    stop_reasons = WATCHED_STOP_REASONS if run.method == WATCHED_METHOD else STOP_REASONS
    stop_reason = stop_reasons[run.stop_reason or ""]
    if signal := run.details.get("signal"):
        stop_reason += f", after {signal}"
    warmup = count(run.warmup_steps or 0, "warm-up step")
    yield "Sampled", f"{sampled}, after {warmup}; {stop_reason}"
    if run.first_step_s:
        text = duration(run.first_step_s, digits=3)
        if run.compile_s:
            text += f", of which about {duration(run.compile_s, digits=3)} compiling"
        yield "First step", text


def _model_lines(run: Run) -> Iterator[tuple[str, str]]:
    if run.params is not None:
        text = f"{run.params:,}"
        if run.mode == "train" and run.trainable_params not in (None, run.params):
            text += f", of which {run.trainable_params:,} are trainable"
        yield "Parameters", text
    for note in run.details.get("notes", []):
        yield "Note", note
    if run.macs is not None:
        text = f"{number(run.macs / 1e9)} per {units.sample_name([run.row()])}"
        if thop_note := advice.thop_note(run):
            text += f"  ({thop_note})"
        yield "GMACs", text
    for index, rewrite in enumerate(run.details.get("rewrites", [])):
        label = "Rewrites" if index == 0 else ""
        yield label, rewrite


def _resource_lines(run: Run) -> Iterator[tuple[str, str]]:
    sample_unit = units.sample_name([run.row()])
    if run.peak_memory_bytes:
        text = memory(run.peak_memory_bytes)
        if run.memory_limit_bytes:
            text += f" of the {memory(run.memory_limit_bytes)} that --memory-limit set"
        elif run.device_memory_bytes:
            text += f" of {memory(run.device_memory_bytes)}"
        if run.device_type == "cpu":
            text += " (the whole process)"
        yield "Peak memory", text
    if run.tflops:
        text = f"{number(run.tflops)} TFLOP/s"
        gpu_specs = specs.lookup(run.device)
        if gpu_specs and run.peak_share:
            peak_name = gpu_specs.peak_column(matmul_precision(run.precision, run.weight_dtype))
            text += f", {run.peak_share:.1%} of the GPU's {peak_name} peak (MFU)"
        yield "Achieved", text
    if run.power_w:
        parts = [f"{run.power_w:.0f} W"]
        if run.joules_per_sample:
            parts.append(f"{number(run.joules_per_sample)} J per {sample_unit}")
        if run.sm_clock_mhz:
            parts.append(f"{run.sm_clock_mhz:.0f} MHz")
        if run.temperature_c:
            parts.append(f"{run.temperature_c:.0f} °C")
        yield "Power", ", ".join(parts)
    if run.cost_per_million:
        if run.cost_per_million_tokens:
            cost = f"{number(run.cost_per_million_tokens)} per million tokens"
        else:
            cost = f"{number(run.cost_per_million)} per million {units.plural(sample_unit)}"
        yield "Cost", f"{cost}, at {run.price_per_hour:g} per hour"


def _rank_lines(run: Run) -> Iterator[tuple[str, str]]:
    if run.backend:
        setup = f"{run.strategy}, {run.backend}" if run.strategy else run.backend
        text = f"{run.world_size} on {count(run.nodes or 1, 'node')} ({setup})"
        if "weight_spread" in run.details:
            text += "; their weights stayed equal"
        yield "Ranks", text
    if run.all_reduce_bytes_per_s:
        text = f"all-reduce at {number(run.all_reduce_bytes_per_s / 1e9)} GB/s"
        if run.communication_s is not None:
            text = f"adds {duration(run.communication_s, digits=3)} to a step; {text}"
        yield "Communication", text


def _wall_time_lines(run: Run) -> Iterator[tuple[str, str]]:
    """Yields where a watched script spent its time, and how many updates it skipped."""
    seconds_by_activity = run.details.get("wall_s", {})
    total_s = sum(seconds_by_activity.values())
    parts = []
    for activity, seconds in seconds_by_activity.items():
        if seconds >= MIN_WALL_TIME_SHARE * total_s:
            parts.append(f"{activity} {seconds / total_s:.0%}")
    if parts:
        yield "Wall time", f"{duration(total_s, digits=3)}: {', '.join(parts)}"
    if skipped := run.details.get("skipped_updates"):
        yield "Loss scaling", f"skipped {count(skipped, 'update')}, which the step time leaves out"


def diagnosis_lines(run: Run) -> Iterator[tuple[str, str]]:
    """Yields what limited the run, and the results of --profile."""
    if run.limited_by:
        yield "Limited by", _format_bottleneck(run)
    elif run.device_type == "cpu" and run.method == BENCHMARK_METHOD and run.mode != "loader":
        yield "Limited by", CPU_IS_THE_LIMIT
    profile = run.details.get("profile")
    if not profile:
        return
    if run.forward_s:
        phases = {"forward": run.forward_s, "backward": run.backward_s, "update": run.update_s}
        parts = [
            f"{name} {duration(seconds, digits=3)}" for name, seconds in phases.items() if seconds
        ]
        yield "Phases", ", ".join(parts)
    total_s = sum(group["seconds"] for group in profile["kinds"])
    for index, group in enumerate(profile["kinds"][:MAX_KERNEL_KINDS]):
        seconds = group["seconds"]
        kind = KERNEL_KIND_LABELS.get(group["kind"], group["kind"])
        text = f"{seconds / total_s:.0%} {kind}, {duration(seconds, digits=3)} per step"
        # "top" lists the group's slowest kernels, each as [name, seconds].
        top_kernel = group["top"][0][0]
        label = "Kernels" if index == 0 else ""
        yield label, f"{text}; top kernel: {top_kernel[:MAX_KERNEL_NAME_LENGTH]}"
    if profile["trace"]:
        yield "Trace", f"{profile['trace']} (open it at ui.perfetto.dev)"


def _format_bottleneck(run: Run) -> str:
    if run.limited_by == "data":
        assert run.data_wait_s and run.speedup_if_fed
        return (
            f"data loading: the device waits {duration(run.data_wait_s, digits=3)} in each step. "
            f"Without the wait, it would run {units.ratio(run.speedup_if_fed)} as fast"
        )
    is_host_bound = run.limited_by == "host"
    if run.device_type == "cpu":
        if is_host_bound:
            return "the script's own code, outside its model, optimizer and loader"
        return CPU_IS_THE_LIMIT
    if not run.device_busy_share:
        return "the host (CPU)" if is_host_bound else "the GPU: it never ran out of work"
    was_busy = f"was busy {run.device_busy_share:.0%} of the time"
    return f"the host (CPU): the GPU {was_busy}" if is_host_bound else f"the GPU: it {was_busy}"
