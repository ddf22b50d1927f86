"""What `watch --fast` did to a script, and the edits that do the same."""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from trainspeed import units
from trainspeed.jobs.watch.reporter import Watched
from trainspeed.record import Run
from trainspeed.report.text.watch_advice import CHANGES_OF_FAST
from trainspeed.spec.switches import SCRIPT_CHANGES
from trainspeed.watch_messages import Place, SpedModel, Speeding

# The advice that --fast can follow by itself.
MENDED = {*CHANGES_OF_FAST, "host"}


def pointer(run: Run, watched: Watched, advice: set[str]) -> Iterator[tuple[str, str]]:
    """For a script that was only watched."""
    could_compile = run.device_type == "cuda" and run.limited_by == "device" and not watched.script.is_compiled
    if run.status == "ok" and not watched.script.speeding and (advice & MENDED or could_compile):
        yield "Faster", "`watch --fast` tries changes on this script while it runs, and keeps those that pay."


def _labels(names: list[str]) -> str:
    return ", ".join(SCRIPT_CHANGES[name] for name in names)


def _speed(run: Run) -> Iterator[tuple[str, str]]:
    speedup, (low, high) = run.details["speedup"], run.details.get("speedup_interval") or (None, None)
    assert run.step_time_s
    text = units.ratio(speedup) + (f" ({units.number(low)} to {units.number(high)})" if low and high else "")
    if own_step_s := run.details.get("own_step_s"):
        rate, unit = (run.throughput, units.rate([run.row()])) if run.throughput else (1 / run.step_time_s, "steps/s")
        unit = "sequences/s" if run.tokens_per_s and run.throughput else unit
        before = rate * run.step_time_s / own_step_s
        text += f", from {units.number(before, 4)} to {units.number(before * speedup, 4)} {unit}"
    yield "Sped up", text


def _cost(run: Run, speeding: Speeding) -> Iterator[tuple[str, str]]:
    cost, speedup = f"cost {units.duration(speeding.lost_s, 2)}", run.details.get("speedup") or 1
    if not speeding.settled_after:
        yield "Trying", f"{cost}. The script ended before it was done, so the step time above includes the trials."
        return
    cost += f", in the first {units.count(speeding.settled_after, 'step')}"
    saved_s = run.details.get("own_step_s", 0) * (1 - 1 / speedup)
    if saved_s > 0 and (steps := math.ceil(speeding.lost_s / saved_s)):
        cost += f". That is won back in {units.count(steps, 'step')}"
    yield "Trying", cost + (". It began from an earlier start's decisions" if speeding.is_from_cache else "")


def lines(run: Run, watched: Watched) -> Iterator[tuple[str, str]]:
    if not (speeding := watched.script.speeding):
        return
    if not speeding.gains:
        yield "Sped up", "no, as no change was kept"
    elif run.details.get("speedup"):
        yield from _speed(run)
    yield from _cost(run, speeding)
    gains, carried = dict[str, float](), 1.0
    for names, gain in speeding.gains:
        if label := _labels([name for name in names if name in speeding.kept]):
            gains[label], carried = gains.get(label, 1) * gain * carried, 1.0
        else:  # A later trial has taken its place, and was timed against it.
            carried *= gain
    for index, (label, gain) in enumerate(gains.items()):
        yield "" if index else "Kept", f"{label}: {units.ratio(gain)}"
    by_reason = defaultdict(list)
    for name, reason in speeding.dropped.items():
        by_reason[reason].append(name)
    for index, (reason, names) in enumerate(by_reason.items()):
        yield "" if index else "Dropped", f"{_labels(names)}: {reason}"


def _edit(place: Place, where: str, added: list[str]) -> Iterator[str]:
    if added:
        yield f"# {place.partition(': ')[0] if place else 'Where the training is set up'}, {where}:"
        yield from added


def _compiling(model: SpedModel) -> list[str]:
    name, is_rewritten = model.name, "rewrite" in model.changes
    lines = ["import trainspeed"] if is_rewritten or model.by_block else []
    # The compiler's options depend on the device, and a trainer may move the model only later.
    moved = f"{name}.cuda()" if model.is_on_usual_card and not model.by_block else name
    lines += [f"trainspeed.accelerate({moved})"] if is_rewritten else []
    settings = ["dynamic=True"] if model.is_dynamic else []
    if model.by_block:
        return [*lines, f"trainspeed.accelerate.compile_blocks({', '.join([name, *settings])})"]
    options = [f"trainspeed.accelerate.compiler_options({name})"] if is_rewritten else []
    options += ['{"triton.cudagraphs": True}'] if "cuda_graph" in model.changes else []
    settings += [f"options={' | '.join(options)}"] if options else []
    return [*lines, f"{name}.compile({', '.join(settings)})"]


def _set_up(model: SpedModel) -> list[str]:
    lines = ['torch.set_float32_matmul_precision("high")'] if "tf32" in model.changes else []
    lines += ["torch.backends.cuda.enable_cudnn_sdp(False)"] if "attention" in model.changes else []
    lines += ["torch.backends.cudnn.benchmark = True"] if "cudnn_benchmark" in model.changes else []
    if "channels_last" in model.changes:
        lines += [f"{model.name}.to(memory_format=torch.channels_last{'_3d' if model.takes_volumes else ''})"]
    return lines + (_compiling(model) if "compile" in model.changes else [])


def code(run: Run, watched: Watched) -> str | None:
    """Each edit is a comment with its file and line, and then what to add there."""
    speeding, loader = watched.script.speeding, watched.script.loader
    if not speeding or not speeding.gains:
        return None
    kept, edits = speeding.kept, list[str]()
    if "loader" in kept and loader:
        settings = {
            "num_workers": loader.workers,
            "persistent_workers": loader.is_persistent,
            "pin_memory": loader.pins_memory,
        }
        where = "as arguments of the DataLoader that is made there, in place of any with those names"
        edits += _edit(loader.place, where, [", ".join(f"{name}={value}" for name, value in settings.items() if value)])
    for model in speeding.models:
        edits += _edit(model.optimizer_place, "before that line", _set_up(model))
    for place in speeding.optimizer_places if "fused_optimizer" in kept else ():
        edits += _edit(place, "as an argument of the optimizer that is made there", ["fused=True"])
    for model in speeding.models:
        if "channels_last" in model.changes and model.gives_images:  # The script may `view` them.
            edits += _edit(model.call_place, f"on the images that the call of {model.name} returns", [".contiguous()"])
        if "bf16" in model.changes:
            autocast = f'with torch.autocast("{run.device_type}", torch.bfloat16):'
            edits += _edit(model.call_place, f"around the call of {model.name} and its loss", [autocast])
    if any("cuda_graph" in model.changes for model in speeding.models):
        begin = ["torch.compiler.cudagraph_mark_step_begin()"]
        edits += _edit(
            speeding.models[0].call_place, "before that line, if it is a step's first call of a model", begin
        )
    return "\n".join(edits)


def shown(run: Run, watched: Watched) -> str | None:
    edits = code(run, watched)
    return edits and f"\nThese edits give the same speed under plain python:\n\n{textwrap.indent(edits, '    ')}"


def row(run: Run, watched: Watched) -> dict[str, Any]:
    """The keys of --json."""
    if not (speeding := watched.script.speeding):
        return {}
    return {
        **{name: run.details.get(name) for name in ("speedup", "speedup_interval")},
        "trying_s": round(speeding.lost_s, 3),
        "kept": speeding.kept,
        "dropped": speeding.dropped,
        "code": code(run, watched) or "",
    }
