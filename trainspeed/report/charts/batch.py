"""Throughput and memory against batch size."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.figure import Figure

from trainspeed.compare.pooling import Pool, grouped
from trainspeed.errors import InputError
from trainspeed.report import labels, units
from trainspeed.report.charts import canvas


def chart(pools: Sequence[Pool]) -> canvas.Chart:
    every = [s for s in grouped(pools, lambda key: key._replace(batch_size=None)).values() if len(s) > 1]
    if not every:
        raise InputError("No selected case has runs at two batch sizes. Make some: -m ResNet50 -b 16,32,64,128")
    every.sort(key=lambda series: (max(pool.latest_local for pool in series), len(series)), reverse=True)
    # One model at a time: their speeds differ too much to share an axis.
    chosen = [series for series in every if series[0].key.workload == every[0][0].key.workload][: len(canvas.LINES)]
    title, names = labels.split([series[0].row for series in chosen], always=["device"], never=["batch"])
    styles = canvas.device_styles(series[0].row["device"] for series in chosen)
    has_memory = any(pool.middle("peak_memory_bytes") for series in chosen for pool in series)
    figure = Figure(figsize=(canvas.WIDTH_IN, 4.4 + 0.2 * len(chosen)), layout="constrained")
    panels = figure.subplots(1, 1 + has_memory, squeeze=False)[0]
    cells, rate = [[title]], units.rate(series[0].row for series in chosen)
    for series, name, (marker, line) in zip(chosen, names, canvas.LINES, strict=False):
        series.sort(key=lambda pool: pool.key.batch_size or 0)
        look = {"color": styles[series[0].key.device][0], "marker": marker, "linestyle": line}
        batches, speeds = [pool.key.batch_size or 0 for pool in series], [pool.throughput for pool in series]
        panels[0].plot(batches, speeds, label=canvas.shorten(name, 130), **look)
        panels[0].vlines(batches, *zip(*(pool.spread for pool in series), strict=True), color=look["color"])
        memories = [pool.middle("peak_memory_bytes") for pool in series]
        if has_memory:
            panels[1].plot(batches, [(size or float("nan")) / 2**30 for size in memories], **look)
        cells.append([name])
        for batch, speed, size in zip(batches, speeds, memories, strict=True):
            cells.append([f"batch {batch}", units.number(speed), units.memory(size) if size else ""])
    for axes, label in zip(panels, [f"Throughput ({rate})", "Peak memory (GiB)"], strict=False):
        sizes = (pool.key.batch_size or 1 for series in chosen for pool in series)
        canvas.doubling_axis(axes, sizes, "Batch size (samples per device)")
        if axes.dataLim.y1 > 20 * axes.dataLim.y0:  # A fast card would flatten the others.
            axes.set_yscale("log")
            label += ", log scale"
        else:
            axes.set_ylim(bottom=0)
        canvas.plain_ticks(axes.yaxis)
        axes.set_ylabel(label)
        axes.grid()
    figure.suptitle(canvas.wrap(title), x=0.01, ha="left", weight="bold", size=10)
    figure.legend(panels[0].lines, [line.get_label() for line in panels[0].lines], loc="outside lower left")
    notes = [] if has_memory else ["These runs have no memory figures."]
    if len(chosen) < len(every):
        notes.append(f"Left out {len(every) - len(chosen)} more series. Choose with -m, -s or --device.")
    return canvas.Chart(figure, ["Result", rate.capitalize(), "Peak memory"], cells, (1, 2), notes)
