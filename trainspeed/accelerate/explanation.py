"""Describes which layers of a model are rewritten, which are not, and why not.

The reasons come from the same checks that each call of a rewritten layer makes. A `row` here is a
`Rewrite`, which is one row of the table in `rewrite.py`.
"""

from __future__ import annotations

from collections import defaultdict

from torch import nn

from trainspeed.accelerate import compiler, rewrite
from trainspeed.accelerate.compiled_blocks.offloading import OFFLOADED_BLOCKS
from trainspeed.accelerate.rewrite import Rewrite


def _display_name(layer_name: str) -> str:
    # The layers of an nn.Sequential have numbers for names, which could be mistaken for counts.
    if layer_name.isdigit():
        return f"model[{layer_name}]"
    return layer_name or "the model"


def _summarize_layers(model: nn.Module, layer_names: list[str]) -> str:
    """Names one or two layers. Of more, it gives the number, the classes, the first and last."""
    names = [_display_name(name) for name in layer_names]
    if len(names) <= 2:
        return " and ".join(names)
    classes = sorted({type(model.get_submodule(name)).__name__ for name in layer_names})
    return f"{len(names)} {' or '.join(classes)} layers (first {names[0]}, last {names[-1]})"


def _why_not_rewritten(row: Rewrite, layer: nn.Module) -> str | None:
    """Returns why the layer runs its original code instead of this rewrite, or None."""
    if reason := rewrite.obstacle(row, layer):
        return reason
    if rewrite.installed_in(layer) is None:
        return "has not been passed to accelerate() in its current state"
    implementation = row.load()
    if hasattr(implementation, "why_last_call_was_skipped"):
        return implementation.why_last_call_was_skipped(layer)
    return None


def _describe_unavailable(rows: list[Rewrite]) -> list[str]:
    """Returns a line for each reason that makes some of these rewrites unavailable."""
    labels_by_reason = defaultdict(list)
    for row in rows:
        if reason := row.why_unavailable():
            labels_by_reason[reason].append(row.label)
    return [
        f"unavailable: {', '.join(labels)} ({reason})"
        for reason, labels in labels_by_reason.items()
    ]


def _describe_inactive(model: nn.Module, installed: list[Rewrite]) -> list[str]:
    """Returns a line for each installed rewrite that cannot act where the model is now."""
    labels = [row.label for row in installed if row.needs_gpu]
    # Without weights, only the input decides where the model runs.
    has_weights = next(model.parameters(), None) is not None
    if not labels or not has_weights:
        return []
    requirement = compiler.unmet_kernel_requirement(model)
    if not requirement:
        return []
    return [f"inactive here: {label} needs {requirement}" for label in labels]


def describe_layers(model: nn.Module, rows: list[Rewrite]) -> list[str]:
    """Returns lines that say which layers these rewrites have changed, and which they have not."""
    name_of = {layer: name for name, layer in model.named_modules()}
    changed: dict[Rewrite, list[str]] = defaultdict(list)
    unchanged: dict[tuple[Rewrite, str], list[str]] = defaultdict(list)
    for row in rows:
        if not row.load():
            continue
        for layer in row.load().layers(model):
            has_other_rewrite = rewrite.installed_in(layer) not in (row, None)
            if has_other_rewrite:
                continue
            if reason := _why_not_rewritten(row, layer):
                unchanged[row, reason].append(name_of[layer])
            else:
                changed[row].append(name_of[layer])

    lines = [] if changed else ["changed no layer"]
    for row, names in changed.items():
        line = f"changed {row.label}: {_summarize_layers(model, names)}"
        if row.supported_calls:
            line += f", for calls {row.supported_calls}"
        lines.append(line)
    if offloaded := sum(layer in OFFLOADED_BLOCKS for layer in name_of):
        lines.append(f"offloaded the inputs of {offloaded} checkpointed blocks to host memory")
    lines += _describe_inactive(model, list(changed))
    for (row, reason), names in unchanged.items():
        subject = "it" if len(names) == 1 else "each"
        layers = _summarize_layers(model, names)
        lines.append(f"left {row.label} off: {layers}, because {subject} {reason}")
    return lines + _describe_unavailable(rows)


def describe_passes(model: nn.Module) -> list[str]:
    """Returns lines that say how many compiler passes would run on the model.

    They do not say which passes change the graph. That is known only during compilation, and not
    at all if the graph comes from the compiler's cache.
    """
    if reason := compiler.why_no_passes(model):
        return [f"no compiler passes: {reason}"]
    count = len(compiler.passes_for(model))
    return [
        f"{count} compiler passes are enabled, and each applies where the graph allows it",
        *_describe_unavailable(rewrite.PASSES),
    ]


def describe_model(model: nn.Module) -> list[str]:
    """Returns the lines of `explain`. An opt-in rewrite is mentioned only if it is installed."""
    installed = {rewrite.installed_in(layer) for layer in model.modules()}
    rows = [row for row in rewrite.LAYER_REWRITES if row in installed or not row.opt_in]
    return describe_layers(model, rows) + describe_passes(model)
