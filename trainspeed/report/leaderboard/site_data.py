"""What the leaderboard shows: the ranking, the cards, the pooled results, and each run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from trainspeed import units
from trainspeed.comparability import Key
from trainspeed.compare import cards, evidence, ranking
from trainspeed.compare.evidence import by_case, is_host_bound
from trainspeed.compare.flags import FLAGS
from trainspeed.compare.pooling import RATIO_ONLY, Pool, grouped, interval, pool, why_unranked
from trainspeed.record import COLUMNS, Row
from trainspeed.report import labels
from trainspeed.report.text import commands, ranking_text

# A result is sent as a list of these. Texts repeat, so each goes as its place in one list of all texts.
TEXTS = ("model", "device", "mode", "recipe", "settings", "how", "unit", "sources", "flags", "labels", "unranked")
OTHERS = ("size", "batch", "devices", "speed", "step", "low", "high", "case", "rank", "ids")
SEARCHED_OF_A_LABEL = 24
SOURCES = {
    "local": "whoever made this page",
    "community": "a contributor who gave no name",
    "imported": "an imported file",
}


def _short(value: float | None) -> float | None:
    return value and float(f"{value:.6g}")


def _flags(row: Row) -> list[str]:
    may_be = is_host_bound(row) and "host_bound" not in row["flags"] and row["mode"] != "loader"
    return [*row["flags"], *(["maybe_host_bound"] if may_be else [])]


def _result(rows: Sequence[Row]) -> dict[str, Any]:
    row = rows[0]
    return {
        "model": labels.model(row),
        "device": row["device"],
        "mode": row["mode"],
        "recipe": labels.recipe(row),
        "size": row["input_size"],
        "batch": row["batch_size"],
        "devices": row["world_size"],
        "settings": labels.describe(row, labels.SETTINGS),
        "how": labels.describe(row, ["threads", "software", "method"]),
        "unit": "score" if row["score"] else units.rate([row]),
        "sources": " ".join(sorted({member["source"] for member in rows})),
        "flags": " ".join(sorted({flag for member in rows for flag in _flags(member)})),
        "labels": " ".join(dict.fromkeys(m["label"][:SEARCHED_OF_A_LABEL] for m in rows if m["label"])),
        "ids": " ".join(member["id"] for member in rows),
    }


def _ranked(member: Pool, case: int, rank: int) -> dict[str, Any]:
    speeds = zip(
        ("speed", "step", "low", "high"), (member.throughput, member.middle("step_time_s"), *member.spread), strict=True
    )
    return _result(member.rows) | {name: _short(value) for name, value in speeds} | {"case": case, "rank": rank}


def _same_batch(key: Key) -> Key:
    return key.case()._replace(batch_size=key.batch_size)


def _interest(case: list[Pool]) -> tuple[int, str, int]:
    cards_at_work = {member.key.device for member in case if not is_host_bound(member.row)}
    return -len(cards_at_work), case[0].row["model"], case[0].key.batch_size or 0


def _results(rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """Ranked only against the same case at the same batch size."""
    cases = sorted(grouped(pool(rows), _same_batch).values(), key=_interest)
    for index, case in enumerate(cases):
        for rank, member in enumerate(sorted(case, key=lambda member: -member.throughput), 1):
            yield _ranked(member, index, rank)
    # Scores have no rank among throughputs, but can be set side by side with each other.
    scores = by_case(evidence.pools(row for row in rows if why_unranked(row) == RATIO_ONLY))
    for index, members in enumerate(scores, len(cases)):
        for figure in sorted(members, key=lambda figure: -figure.throughput):
            speeds = dict.fromkeys(("speed", "low", "high"), _short(figure.throughput))
            yield _result(figure.rows) | speeds | {"case": index, "unranked": RATIO_ONLY}
    done = {row["id"] for members in scores for figure in members for row in figure.rows}
    for row in rows:
        if row["id"] not in done and (reason := why_unranked(row)):
            speeds = {"speed": _short(row["throughput"] or row["score"]), "step": _short(row["step_time_s"])}
            yield _result([row]) | speeds | {"unranked": reason}


def _speed(row: Row) -> str:
    if row["score"]:
        return f"a score of {units.number(row['score'])}, whose unit is unknown; only ratios between cards count"
    if not row["throughput"]:
        return ""
    low, high = (units.number(end, 4) for end in interval(units.in_tokens(row)))
    return f"{units.speed(row)} ({f'95%: {low} to {high}' if row['ci_low_s'] else 'its source gives no interval'})"


def _run(row: Row) -> dict[str, Any]:
    return {
        "speed": _speed(row),
        "flags": _flags(row),
        "who": row["credit"] or SOURCES.get(row["source"], row["source"]),
        "method": labels.describe(row, ["software", "method"]),
        "memory": row["peak_memory_bytes"] and units.memory(row["peak_memory_bytes"]),
        "command": commands.command_of(row),
        "columns": {name: value for name in COLUMNS if (value := row[name]) not in (None, [])},
    }


def _sheet(device: str) -> list[tuple[str, str]]:
    if not (card := cards.of(device)):
        return []
    lines = {
        "Family": f"{card.maker} {card.family}".replace("Apple Apple", "Apple"),
        "Memory": card.name == card.driver_name and card.memory_bytes and f"{card.memory_bytes / 2**30:g} GB",
        "Bandwidth": f"{card.bandwidth_gb_s:,g} GB/s",
        "Dense TFLOP/s": ", ".join(f"{unit} {rate:,g}" for unit, rate in card.tflops.items()),
        "Power": card.watts and f"{card.watts:g} W",
        "Sources": card.sources.replace(" ", ", "),
    }
    return [(name, str(text)) for name, text in lines.items() if text]


def _place(place: ranking.Place) -> dict[str, Any]:
    methods = ", ".join(f"{count} by {labels.method({'method': name})}" for name, count in place.methods.items())
    if place.inference_cases:
        methods += f"; {place.inference_cases} of them inference"
    return place.row() | {"split": ranking_text.split(place), "methods": methods}


def of(rows: Sequence[Row]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """What the page needs at once, and the runs in the order that its results list their ids."""
    results, ranked = list(_results([units.in_tokens(row) for row in rows])), ranking.rank(rows)
    texts: dict[str | None, int] = {}
    packed = [
        [*(texts.setdefault(result.get(name), len(texts)) for name in TEXTS), *map(result.get, OTHERS)]
        for result in results
    ]
    devices, by_id = sorted({row["device"] for row in rows}), {row["id"]: row for row in rows}
    data = {
        "fields": {"texts": TEXTS, "others": OTHERS},
        "texts": list(texts),
        "results": packed,
        "baseline": ranked.baseline,
        "places": list(map(_place, ranked.places)),
        "bases": ranking.BASES,
        "cards": {name: {"short": labels.device({"device": name}), "sheet": _sheet(name)} for name in devices},
        "meanings": {name: flag.meaning for name, flag in FLAGS.items()},
        "credits": sorted({row["credit"] for row in rows if row["credit"] and row["source"] == "published"}),
    }
    return data, [_run(by_id[run_id]) for result in results for run_id in result["ids"].split()]
