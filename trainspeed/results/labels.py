"""Describes a run's settings in words, for tables, charts and messages.

A facet is one part of such a description, such as the model, the batch size or the optimizer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from trainspeed.core import case_names, frameworks, model_arguments, units
from trainspeed.core.comparability import minor_version
from trainspeed.core.names import printable
from trainspeed.core.optimizers import OPTIMIZERS
from trainspeed.core.precisions import low_precision_dtype
from trainspeed.core.record import AB_METHOD, BENCHMARK_METHOD, WATCHED_METHOD, Row
from trainspeed.core.switches import ORIGINAL_SWITCHES, SWITCHES
from trainspeed.core.units import GIB
from trainspeed.results.sources import SOURCES

# METHODS and FRAMEWORKS map the values of the columns `method` and `framework` to display names.
METHODS = {
    BENCHMARK_METHOD: "steady state",
    AB_METHOD: "A/B",
    **{name: source.title for name, source in SOURCES.items()},
}
FRAMEWORKS = {name: framework.title for name, framework in frameworks.FRAMEWORKS.items()}

_DEFAULT_NUM_CLASSES = 10
_DEFAULT_OPTIMIZER = "sgd"


def _join_nonempty(parts: Iterable[str]) -> str:
    return ", ".join(part for part in parts if part)


def method(row: Row) -> str:
    """Returns the display name of a run's measuring method."""
    return METHODS.get(row["method"]) or str(row["method"]).replace("-", " ")


def software(row: Row) -> str:
    """Returns the framework and its version, or torchvision's version if only that is known."""
    name: str = FRAMEWORKS.get(row["framework"]) or row["framework"]
    version = minor_version(row["framework_version"])
    if version and row["rewrite_version"]:
        return f"{name} {version} with rewrites {row['rewrite_version']}"
    if version:
        return f"{name} {version}"
    if row["torchvision_version"]:
        return f"torchvision {minor_version(row['torchvision_version'])}"
    return name


def device(row: Row) -> str:
    """Returns the device's name without "NVIDIA" and "GeForce"."""
    return str(row["device"]).removeprefix("NVIDIA ").removeprefix("GeForce ")


def model(row: Row) -> str:
    """Returns the model's name. A user's own model also gets the start of its hash."""
    if row["model_hash"]:
        return f"{row['model']} #{row['model_hash'][:4]}"
    return str(row["model"])


def hash_meaning(row: Row) -> str:
    """Returns a sentence that explains the hash in `model(row)`, or "" if it has none."""
    if not row["model_hash"]:
        return ""
    start = printable(row["model_hash"][:4])
    if row["method"] == WATCHED_METHOD:
        return f"#{start} is a hash of the script's path, to tell apart scripts of the same name."
    if row["mode"] == "loader":
        return f"#{start} is a hash that identifies your images, or your file with make_loader."
    return f"#{start} is a hash of the model's definition, to tell apart its versions."


def recipe(row: Row) -> str:
    """Returns the precision, the weights' dtype and the switches, such as "bf16, --fast"."""
    # `autocast_too` means that the run used autocast although its weights have a low precision.
    if row["autocast_too"]:
        parts = [f"{row['precision']} autocast"]
    else:
        parts = [row["precision"] or "precision unknown"]
    if low_precision_dtype(row["weight_dtype"]):
        parts.append(f"{row['weight_dtype']} weights")
    return ", ".join(parts + _switch_labels(row))


def _switch_labels(row: Row) -> list[str]:
    """Returns the labels of the switches that are on, with "--fast" in place of its switches."""
    enabled = [switch for switch in SWITCHES.values() if row[switch.name]]
    missing = _missing_fast_switches(row)
    # Some switches apply only to certain models, so a run without them still counts as --fast.
    counts_as_fast = all(SWITCHES[name].needs_in_model for name in missing)
    if not counts_as_fast:
        return [switch.label for switch in enabled]

    fast_label = "--fast"
    if missing:
        names = [units.plural(name.replace("_", " ")) for name in missing]
        fast_label += " without " + " or ".join(names)
    return [fast_label] + [switch.label for switch in enabled if not switch.in_fast]


def _missing_fast_switches(row: Row) -> list[str]:
    """Returns the names of the switches that belong to --fast but were not on in this run."""
    missing = []
    for name, switch in SWITCHES.items():
        # A run keeps its label when a later version adds a switch to --fast.
        is_newer_than_run = name not in ORIGINAL_SWITCHES and row[name] is None
        if switch.in_fast and not row[name] and not is_newer_than_run:
            missing.append(name)
    return missing


def model_changes(row: Row) -> str:
    """Returns what --set and --lora changed about the model."""
    parts = []
    if row["model_args"]:
        parts.append(" ".join(model_arguments.to_key_value_strings(row["model_args"])))
    if row["lora"]:
        parts.append(f"LoRA {row['lora']}")
    return _join_nonempty(parts)


def case(row: Row) -> str:
    """Returns what a run measured in one line, such as "VGG16, batch 8, 224 px, train, bf16"."""
    parts = [case_names.title(row), _accumulation(row), model_changes(row)]
    if row["mode"] == "loader":
        parts.append(f"{row['pipeline']} pipeline")
    else:
        parts.append(f"{row['mode']}, {recipe(row)}")
    # The optimizer is named only if its state is quantized, which `state_number_bytes` shows.
    if row["optimizer"] in OPTIMIZERS and OPTIMIZERS[row["optimizer"]].state_number_bytes:
        parts.append(row["optimizer"])
    if row["framework"] != "torch" and row["framework"] in FRAMEWORKS:
        parts.append(f"in {FRAMEWORKS[row['framework']]}")
    if row["clip"]:
        parts.append(_gradient_clipping(row))
    parts.append(_memory_limit(row))
    return printable(_join_nonempty(parts))


def notes(row: Row) -> str:
    """Returns a run's flags, preceded by its status unless that is "ok"."""
    if row["status"] == "ok":
        return " ".join(row["flags"])
    return " ".join([row["status"], *row["flags"]])


def notes_in_words(row: Row) -> str:
    """Returns the same as `notes`, in words instead of the stored names."""
    words = [flag(name) for name in row["flags"]]
    if row["status"] != "ok":
        words.insert(0, "out of memory" if row["status"] == "oom" else row["status"])
    return ", ".join(words)


def flag(name: str) -> str:
    """Returns a flag's name in words, such as "too slow" for `too_slow`."""
    return name.replace("maybe_", "possibly ").replace("_bound", "-bound").replace("_", " ")


def _recipe_unless_loader(row: Row) -> str:
    return "" if row["mode"] == "loader" else recipe(row)


def _num_classes(row: Row) -> str:
    if row["num_classes"] in (None, _DEFAULT_NUM_CLASSES):
        return ""
    return f"{row['num_classes']} classes"


def _optimizer(row: Row) -> str:
    return "" if row["optimizer"] in (None, _DEFAULT_OPTIMIZER) else row["optimizer"]


def _gradient_clipping(row: Row) -> str:
    if row["clip"]:
        return f"clip {row['clip']:g}"
    return "clipped" if row["clipped"] else ""


def _pipeline(row: Row) -> str:
    return f"{row['pipeline']} pipeline" if row["pipeline"] else ""


def _workers(row: Row) -> str:
    return "" if row["workers"] is None else units.count(row["workers"], "worker")


def _accumulation(row: Row) -> str:
    return f"{row['accumulation']} batches a step" if row["accumulation"] else ""


def _device_count(row: Row) -> str:
    if row["world_size"] <= 1:
        return ""
    if row["nodes"] and row["nodes"] > 1:
        return f"{row['world_size']} devices on {row['nodes']} nodes"
    return f"{row['world_size']} devices"


def _distributed_settings(row: Row) -> str:
    parts = []
    if row["strategy"]:
        parts.append(row["strategy"])
    if row["gather_dtype"]:
        parts.append(f"gathered in {row['gather_dtype']}")
    if row["compression"]:
        parts.append(f"{row['compression']} gradients")
    if row["sync_bn"]:
        parts.append("SyncBatchNorm")
    return ", ".join(parts)


def _memory_limit(row: Row) -> str:
    limit_bytes = row["memory_limit_bytes"]
    return f"within {limit_bytes / GIB:g} GiB" if limit_bytes else ""


def _cpu_threads(row: Row) -> str:
    if row["device_type"] == "cpu" and row["threads"]:
        return units.count(row["threads"], "thread")
    return ""


# The facets cover every part of the comparison key, in the order in which a label lists them.
# A facet's function returns "" for a default value that needs no mention.
FACETS: dict[str, Callable[[Row], str]] = {
    "model": model,
    "device": device,
    "build": model_changes,
    "batch": case_names.batch_size,
    "size": case_names.input_size,
    "mode": lambda row: str(row["mode"]),
    "recipe": _recipe_unless_loader,
    "classes": _num_classes,
    "optimizer": _optimizer,
    "clip": _gradient_clipping,
    "pipeline": _pipeline,
    "workers": _workers,
    "accumulation": _accumulation,
    "devices": _device_count,
    "sharing": _distributed_settings,
    "memory": _memory_limit,
    "variant": lambda row: row["variant"] or "",
    "threads": _cpu_threads,
    "software": software,
    "method": method,
}
# Runs that differ only in these facets are shown side by side in a comparison.
_COMPARED_FACETS = ("device", "batch", "threads", "software", "method")
# Together with the model, the remaining facets define the case that is compared.
SETTINGS = tuple(name for name in FACETS if name not in ("model", *_COMPARED_FACETS))


def describe(row: Row, facets: Sequence[str]) -> str:
    """Returns the named facets of a run, separated by commas."""
    if "method" in facets and method(row).startswith(f"{software(row)}'s "):
        # A method such as "llmq's benchmark" already names the software.
        facets = [name for name in facets if name != "software"]
    return printable(_join_nonempty(FACETS[name](row) for name in facets))


def title_and_labels(
    rows: Sequence[Row], always: Sequence[str] = (), never: Sequence[str] = ()
) -> tuple[str, list[str]]:
    """Returns one title for all the rows, and a label for each row.

    The title has the facets that all rows share, and the labels have the facets that differ.
    The facets in `always` go into the labels even if they are shared. Those in `never` are omitted.
    """
    title_facets = []
    label_facets = []
    for name, describe_facet in FACETS.items():
        if name in never:
            continue
        if name in always or len(set(map(describe_facet, rows))) > 1:
            label_facets.append(name)
        else:
            title_facets.append(name)
    title = describe(rows[0], title_facets)
    return title, [describe(row, label_facets) for row in rows]
