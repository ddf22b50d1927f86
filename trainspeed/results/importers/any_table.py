"""A table in someone's own wording, which says at least a model, a batch size, and a speed or a step time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from trainspeed import summary
from trainspeed.names import several_devices
from trainspeed.record import Run
from trainspeed.results.importers.grid import MODEL_HEADERS, Record, TableFormat, fold
from trainspeed.spec.config import MODES
from trainspeed.spec.precisions import BF16, FP16, FP32, PRECISIONS, STOCK
from trainspeed.spec.registry import canonical_model

WANTED = "columns for the model, the batch size, and the throughput or the step time"
OTHER_PRECISION_NAMES = {
    **dict.fromkeys(["amp", "mixed", "half", "float16", "ampfp16", "ampfloat16", "fp16mixed", "16mixed"], FP16.name),
    **dict.fromkeys(["bfloat16", "ampbf16", "ampbfloat16", "bf16mixed"], BF16.name),
    **dict.fromkeys(["float32", "single", "float"], FP32.name),
    "default": STOCK.name,
}
OTHER_MODE_NAMES = {"training": "train", "inference": "infer", "eval": "infer"}


def _spellings(*parts: str) -> list[str]:
    """Every way to take one of the words of each part. "-" takes none."""
    return [fold("".join(words)) for words in product(*map(str.split, parts)) if fold("".join(words))]


_SPEED = "throughput speed training_speed training_throughput"
_SAMPLES = "samples images imgs img im examples sequences"
_TIME = ["- avg average mean median", "step_time time_per_step time_each_step iteration_time batch_time time"]
_HEADERS = {
    "model": _spellings(" ".join(MODEL_HEADERS), "- name"),
    "device": _spellings("device gpu card graphics_card accelerator hardware", "- name model type"),
    "batch_size": _spellings("batch batch_size bs minibatch minibatch_size"),
    "batch_per_device": _spellings("batch batch_size bs", "per -", "gpu device")
    + _spellings("per", "gpu device", "batch_size"),
    "input_size": _spellings("input_size image_size img_size resolution seq_len sequence_length", "- px"),
    "precision": _spellings("precision dtype data_type"),
    "amp": _spellings("amp mixed_precision autocast"),
    "epochs": _spellings("- num", "epochs steps iterations iters"),
    "mode": ["mode", "phase"],
    "framework": ["framework"],
    "world_size": _spellings("- num number_of n", "gpus devices") + _spellings("gpu_count world_size"),
    "compile": _spellings("compile compiled torch_compile"),
    "channels_last": ["channelslast"],
    "throughput": _spellings(f"- {_SPEED}", _SAMPLES, "- per", "s sec second") + _spellings(f"{_SPEED} ips fps"),
    "time_s": _spellings(*_TIME, "s sec seconds") + _spellings("s sec seconds", "- per", "step iter iteration batch"),
    "time_ms": _spellings("step_ms")
    + _spellings(*_TIME, "ms")
    + _spellings("ms", "- per", "step iter iteration batch"),
    "time_us": _spellings(*_TIME, "us"),
    "time": _spellings(*_TIME),
}


def framework_name(text: str) -> str:
    return text.casefold().rstrip(".").replace("pytorch", "torch")


def precision_name(text: str) -> str:
    return OTHER_PRECISION_NAMES.get(fold(text), fold(text))


def precision_of(record: Record) -> str | None:
    if (text := record.text("precision")) and precision_name(text) not in PRECISIONS:
        raise record.error(f"precision must be one of {', '.join(PRECISIONS)}, not {text[:40]!r}")
    return precision_name(text) if text else None


def from_throughput(run: Run, throughput: float) -> Run:
    timed = summary.with_rates(replace(run, step_time_s=run.samples_per_step / throughput))
    return replace(timed, throughput=throughput)


def _step_time(record: Record) -> float:
    if "epochs" in record.cells:
        raise record.error("beside a number of epochs or steps, the time may be a total; drop that column if it is not")
    column = next(name for name in ("time_s", "time_ms", "time_us", "time") if name in record.cells)
    unit = column.partition("_")[2]
    if written := re.fullmatch(r"(.*\d)\s*(m?s)", record.text(column) or ""):
        record.cells[column], unit = written[1], written[2]
    if not unit:
        raise record.error("the step time has no unit; write s or ms in the header or after each figure")
    return record.positive(column) / {"s": 1, "ms": 1e3, "us": 1e6}[unit]


def _row(record: Record) -> Iterator[Run]:
    mode = (record.text("mode") or "train").casefold()
    if (mode := OTHER_MODE_NAMES.get(mode, mode)) not in MODES:
        raise record.error(f"mode must be one of {', '.join(MODES)}, not {mode[:40]!r}")
    if square := re.fullmatch(r"(\d+) ?(?:[x×] ?\1|px)", record.text("input_size") or ""):
        record.cells["input_size"] = square[1]
    world_size = record.count("world_size") if record.text("world_size") else 1
    device = record.text("device")
    if several := several_devices(device or ""):
        world_size, device = several
    elif device and re.fullmatch(r"\d{1,3}", device):
        raise record.error(f"the device {device!r} looks like a number of GPUs; call that column `GPUs`")
    is_per_device = "batch_per_device" in record.cells
    run = Run(
        model=canonical_model(record.name("model")),
        device=record.source.device(record.line, device),
        mode=mode,
        framework=framework_name(record.text("framework") or "torch"),
        batch_size=record.count("batch_per_device" if is_per_device else "batch_size"),
        input_size=record.count("input_size") if record.text("input_size") else None,
        precision=precision_of(record) or {True: FP16.name, False: FP32.name, None: None}[record.truth("amp")],
        compile=record.truth("compile"),
        channels_last=record.truth("channels_last"),
        world_size=world_size,
        flags=("batch_uncertain",) if world_size > 1 and not is_per_device else (),
        method="other-table",
    )
    if "throughput" in record.cells:
        yield from_throughput(run, record.positive("throughput"))
    else:
        yield summary.with_rates(replace(run, step_time_s=_step_time(record)))


FORMAT = TableFormat(
    "a table of results",
    {spelling: column for column, spellings in _HEADERS.items() for spelling in spellings},
    [
        frozenset({"model", batch, speed})
        for speed in ("throughput", "time_s", "time_ms", "time_us", "time")
        for batch in ("batch_size", "batch_per_device")
    ],
    ["throughput", "time_s", "time_ms", "time_us", "time"],
    _row,
    has_common_words=True,
)
