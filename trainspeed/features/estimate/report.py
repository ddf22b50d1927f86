"""The table and the notes that `estimate` prints. A "~" marks each predicted number."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from trainspeed.core import case_names, registry, terminal, units
from trainspeed.core.machine import CONTEXT_BYTES
from trainspeed.core.optimizers import OPTIMIZERS
from trainspeed.core.precisions import BF16, FP8, FP16, NF4, low_precision_dtype
from trainspeed.features.estimate import memory, recipe_code
from trainspeed.features.estimate.config_search import WOULD_FIT
from trainspeed.features.estimate.estimates import CAVEATS, ESTIMATED, GpuEstimate
from trainspeed.features.estimate.job import Job
from trainspeed.gpus import specs
from trainspeed.results import labels

TEXT_COLUMNS = ("GPU", "Precision", "Recipe", "Fits", "Basis")
# These columns move into the title if all rows have the same value.
TITLE_COLUMNS = ("Batch", "Precision")
# The code is printed for at most this many different recipes.
MAX_CODE_BLOCKS = 2
# How the table and the notes show each key of `CAVEATS`.
CAVEAT_LABELS = {
    "host_bound": "host-bound",
    "in_fp32": "fp32",
    "other_maker": "not NVIDIA",
    "unfused_attention": "no fused attention",
    "laptop": "laptop",
    "other_tool": "third-party",
    "older_rewrites": "older --fast",
    "no_runs": "uncalibrated",
    "no_diffusion_runs": "no diffusion runs",
    "no_fp8_runs": "no fp8 runs",
    "several_cards": "per GPU",
    "probed": "probed",
}


def print_estimates(estimates: Sequence[GpuEstimate], job: Job) -> None:
    """Prints a title, a table with a row for each GPU, and notes. Empty columns are left out."""
    fitting_first = sorted(estimates, key=lambda estimate: estimate.fits is False)
    rows = [_cells(estimate) for estimate in fitting_first]
    # These cells are the same in every row, so they go into the title.
    shared = {}
    for column in TITLE_COLUMNS:
        if len({row[column] for row in rows}) == 1:
            shared[column] = rows[0][column]
    header = [
        column for column in rows[0] if column not in shared and any(row[column] for row in rows)
    ]
    cells = [[row[column] for column in header] for row in rows]
    numeric = [index for index, column in enumerate(header) if column not in TEXT_COLUMNS]

    terminal.say(_title(estimates, shared), "bold")
    terminal.print_table(header, cells, numeric)
    for note in _notes(estimates, job):
        terminal.say(note)
    for line in _code_lines(fitting_first):
        terminal.say(line)


def _title(estimates: Sequence[GpuEstimate], shared_cells: dict[str, str]) -> str:
    first = estimates[0]
    case = first.row() | {"batch_size": shared_cells.get("Batch")}
    if first.tokens_per_s and first.throughput:
        case["tokens_per_sample"] = round(first.tokens_per_s / first.throughput)
    words = [case_names.title(case)]
    if "Precision" in shared_cells:
        words.append(f"precision {shared_cells['Precision']}")
    if first.lora:
        words.append(f"LoRA {first.lora}")
    fit_chose_dtype = any("weight_dtype" in estimate.chosen for estimate in estimates)
    if low_precision_dtype(first.weight_dtype) and not fit_chose_dtype:
        words.append(f"{first.weight_dtype} weights")
    # What --fit has chosen is shown in the table.
    if all(each.checkpointing and "checkpointing" not in each.chosen for each in estimates):
        words.append("checkpointing")
    if all(estimate.compile for estimate in estimates):
        words.append("compiled")
    return ", ".join(words)


def _cells(estimate: GpuEstimate) -> dict[str, str]:
    """Returns the text of each column for one GPU."""
    usable_bytes = estimate.device_memory_bytes
    usual_bytes = estimate.usual_peak_memory_bytes
    caveat_labels = [CAVEAT_LABELS[name] for name in _shown_caveats(estimate)]
    return {
        "GPU": labels.device(estimate.row()),
        "Batch": str(estimate.batch_size),
        "Precision": estimate.precision,
        "Recipe": _recipe_cell(estimate),
        **_speed_cells(estimate),
        "Peak memory": _prefix(estimate.memory_basis) + units.memory(estimate.peak_memory_bytes),
        "Usual script": "~" + units.memory(usual_bytes) if usual_bytes else "",
        "Usable memory": units.memory(usable_bytes) if usable_bytes else "",
        "Fits": str(estimate.verdict),
        "Largest batch": _largest_batch_cell(estimate),
        "Total hours": _job_cell(estimate, estimate.hours),
        "Total cost": _job_cell(estimate, estimate.cost),
        "Basis": ", ".join([estimate.basis, *caveat_labels]),
    }


def _shown_caveats(estimate: GpuEstimate) -> Sequence[str]:
    """Returns a row's caveats. A row that does not fit has no speed, and no caveats about one."""
    if estimate.fits is False:
        return [name for name in estimate.caveats if name == "several_cards"]
    return estimate.caveats


def _prefix(basis: str) -> str:
    return "~" if basis == ESTIMATED else ""


def _recipe_cell(estimate: GpuEstimate) -> str:
    """Describes what --fit chose, apart from the batch size."""
    words = []
    if "weight_dtype" in estimate.chosen:
        words.append(f"{estimate.weight_dtype} weights")
    if "optimizer" in estimate.chosen:
        words.append(str(estimate.optimizer))
    if "checkpointing" in estimate.chosen:
        words.append("checkpointing")
    if "fast" in estimate.chosen:
        words.append("--fast")
    return ", ".join(words)


def _speed_cells(estimate: GpuEstimate) -> dict[str, str]:
    speed = estimate.throughput
    low = estimate.throughput_low
    high = estimate.throughput_high
    if not (speed and low and high and estimate.step_time_s):
        return {}

    is_diffusion = registry.is_diffusion(estimate.model)
    speed_column = "Images/s" if is_diffusion else "Samples/s"
    scale = 1.0
    if estimate.tokens_per_s:
        speed_column = "Tokens/s"
        scale = estimate.tokens_per_s / speed

    prefix = _prefix(estimate.basis)
    low_text = units.approximate(scale * low)
    high_text = units.approximate(scale * high)
    cells = {
        speed_column: prefix + units.approximate(scale * speed),
        "Range": f"{low_text} to {high_text}" if low_text != high_text else "",
        "s/step": prefix + units.approximate(estimate.step_time_s) if is_diffusion else "",
    }
    if estimate.fits is False:
        return dict.fromkeys(cells, "")
    return cells


def _largest_batch_cell(estimate: GpuEstimate) -> str:
    used_fit_option = bool(estimate.chosen)
    if used_fit_option or estimate.largest_batch is None:
        return ""
    return f"~{estimate.largest_batch:,}" if estimate.largest_batch else "none"


def _job_cell(estimate: GpuEstimate, value: float | None) -> str:
    """Formats the hours or the cost of a job, unless the case does not fit."""
    if not value or estimate.fits is False:
        return ""
    return _prefix(estimate.basis) + units.approximate(value)


def _job_note(job: Job, has_cost: bool) -> str:
    """Says what the columns "Total hours" and "Total cost" are the totals of."""
    epochs = job.epochs or 1
    epoch_noun = "epoch" if epochs == 1 else "epochs"
    epoch_size = f"{job.tokens:,.12g} tokens" if job.tokens else f"{job.samples:,.12g} samples"
    whole_job = f"the whole job: {epochs:,g} {epoch_noun} of {epoch_size}"
    if has_cost:
        return f"Total hours and total cost are for {whole_job}, at your --price-per-hour."
    return f"Total hours are for {whole_job}."


def _notes(estimates: Sequence[GpuEstimate], job: Job) -> Iterator[str]:
    with_speed = [
        estimate for estimate in estimates if estimate.throughput and estimate.fits is not False
    ]
    yield f"Task: {estimates[0].task}"
    if with_speed:
        yield (
            "~ marks an estimate. The real speed should be within its range 80% of the time. "
            "Data loading is not included."
        )
    else:
        yield "~ marks an estimate."
    if any(estimate.hours for estimate in with_speed):
        yield _job_note(job, has_cost=any(estimate.cost for estimate in with_speed))
    caveats = [name for estimate in estimates for name in _shown_caveats(estimate)]
    for name in dict.fromkeys(caveats):
        yield f"{CAVEAT_LABELS[name]}: {CAVEATS[name]}."
    gpus_by_difference = _gpus_by_text(estimates, lambda estimate: estimate.usual_script)
    for difference, gpus in gpus_by_difference.items():
        label = f"Usual script for {gpus}" if len(gpus_by_difference) > 1 else "Usual script"
        yield f"{label}: the peak memory of a script that {difference}."
    if any(map(_usual_script_needs_the_same, estimates)):
        if any(estimate.usual_script for estimate in estimates):
            yield "Where the table has no peak for the usual script, it needs the same memory."
        else:
            yield "The script that tutorials use for this recipe needs the same memory."
    for warning, gpus in _gpus_by_text(estimates, _attention_warning).items():
        yield f"{gpus}: {warning}."
    for reason, gpus in _gpus_by_text(estimates, _why_fp16).items():
        yield f"{gpus}: {reason}."
    if any(False in (estimate.fits, estimate.usual_fits) for estimate in estimates):
        yield (
            f"In addition to the peak memory, a GPU needs {units.memory(CONTEXT_BYTES)} for the "
            f"driver and {memory.FRAGMENTATION:.0%} of the activations' size for fragmentation."
        )
    for credit, gpus in _gpus_by_text(estimates, lambda estimate: estimate.credit).items():
        yield f"{gpus}: measured by {credit}."

    # With --fit, `chosen` always has at least the batch size.
    used_fit_option = bool(estimates[0].chosen)
    if used_fit_option:
        for details, gpus in _gpus_by_text(estimates, _fit_details).items():
            yield from f"\n{gpus}:{details}".split("\n")
        return
    if len({estimate.batch_size for estimate in estimates}) == 1:
        yield _memory_line(estimates[-1])
    for remedy, gpus in _gpus_by_text(estimates, lambda estimate: estimate.remedy).items():
        yield f"{gpus}: {remedy}."


def _usual_script_needs_the_same(estimate: GpuEstimate) -> bool:
    # Only the recipes that have code have a usual script, and no tutorial uses our fp8 weights.
    if not estimate.code or estimate.weight_dtype == FP8.name:
        return False
    return not (estimate.usual_script or _attention_warning(estimate))


def _attention_warning(estimate: GpuEstimate) -> str | None:
    if recipe_code.REPEATED_KEYS[-1] not in (estimate.code or ""):
        return None
    return "a script may need far more memory without the code's line for sdpa_attention"


def _why_fp16(estimate: GpuEstimate) -> str | None:
    gpu = specs.lookup(estimate.device)
    if (
        FP16.name in (estimate.precision, estimate.weight_dtype)
        and gpu
        and not gpu.support.has_bf16
    ):
        return "fp16 is used, because there is no hardware support for bf16"
    return None


def _code_lines(estimates: Sequence[GpuEstimate]) -> Iterator[str]:
    """Yields the code of the recipes that fit. It is not indented, so that it can be pasted."""
    fitting = [estimate for estimate in estimates if estimate.fits is not False]
    gpus_by_code = _gpus_by_text(fitting, lambda estimate: estimate.code)
    for code, gpus in list(gpus_by_code.items())[:MAX_CODE_BLOCKS]:
        yield ""
        yield f"# This recipe in your own script, for: {gpus}"
        yield from code.splitlines()
    if len(gpus_by_code) > MAX_CODE_BLOCKS:
        yield ""
        yield "The other GPUs need other code. To see it, name one of them with --on."


def _gpus_by_text(
    estimates: Sequence[GpuEstimate], text_of: Callable[[GpuEstimate], str | None]
) -> dict[str, str]:
    """Maps each distinct text to the names of the GPUs that have it, joined by commas."""
    names_by_text: dict[str, list[str]] = {}
    for estimate in estimates:
        if text := text_of(estimate):
            names_by_text.setdefault(text, []).append(labels.device(estimate.row()))
    return {text: ", ".join(names) for text, names in names_by_text.items()}


def _memory_line(estimate: GpuEstimate) -> str:
    parts = [
        f"{name.replace('_', ' ')} {units.memory(size)}"
        for name, size in estimate.memory_parts.items()
        if size
    ]
    return f"Memory: {', '.join(parts)}."


def _fit_details(estimate: GpuEstimate) -> str:
    """Describes the choice of --fit for one GPU, on indented lines."""
    lines = [str(estimate.command), _memory_line(estimate)]
    if estimate.fits is False:
        lines.append(
            "None of the recipes that --fit tried fits, and this one needs the least memory. "
            f"Starting from this command, {estimate.remedy}."
        )
        if str(estimate.remedy).startswith(WOULD_FIT):
            lines.append("To get the code, run `estimate --fit` again with those options.")
    elif compromises := list(_compromises(estimate)):
        lines.append(f"To make the job fit, --fit had to {' and to '.join(compromises)}.")
    return "".join(f"\n  {line}" for line in lines)


def _compromises(estimate: GpuEstimate) -> Iterator[str]:
    """Yields each choice of --fit that can change the results of the training."""
    chosen = estimate.chosen
    if chosen.get("weight_dtype") == FP8.name:
        yield "quantize the frozen weights and their matmuls to 8 bits"
    if chosen.get("weight_dtype") == NF4:
        yield "quantize the frozen weights to 4 bits"
    trains_all_weights = estimate.optimizer and not estimate.lora
    if chosen.get("weight_dtype") == BF16.name and trains_all_weights:
        yield "train the weights in bf16, which rounds small updates away"
    if "optimizer" in chosen and OPTIMIZERS[chosen["optimizer"]].state_number_bytes:
        yield "quantize the optimizer's state to 8 bits"
    if "fast" in chosen:
        yield f"add --fast, which computes in {estimate.precision} with trainspeed's faster layers"
