"""Predict a step's time and memory on any card: the roofline's guess, corrected by the runs in the database.

The logarithm of measured over guessed time is taken as a sum of small effects: of the model, the card, its family, the
recipe, and pairs of those. Each effect is expected to be near zero, give or take its entry in SPREADS, and the runs
narrow that down. This is Bayesian linear regression, so the range widens by itself where runs are lacking.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from statistics import NormalDist, median
from typing import NamedTuple

import numpy

from trainspeed.compare import cards, evidence, reference, roofline
from trainspeed.compare.cards import Card
from trainspeed.compare.pooling import Pool, why_unranked
from trainspeed.names import device_key
from trainspeed.protocol import Footprint
from trainspeed.record import OWN_METHOD, Row, samples_per_step
from trainspeed.spec.precisions import narrow_weights
from trainspeed.stats import Estimate

RANGE = 0.8
MOST_FIGURES = 1200
SPREADS = {
    "part": 0.15,
    "part by recipe": 0.2,
    "part by family": 0.08,
    "part by card": 0.1,
    "other maker": 0.5,
    "its family": 0.4,
    "card": 0.06,
    "power": 0.1,
    "method": 0.03,
    "card by method": 0.03,
    "model": 0.08,
    "model by part": 0.3,
    "model by recipe": 0.08,
    "model by family": 0.14,
    "unknown scale": 10.0,
    "run": 0.04,
}
# Other tools' models, and the registry's that are most like them. These give only the mix of arithmetic and traffic.
STAND_INS = {
    "bert": "BERT_base",
    "swin": "Swin_t",
    "vit": "VIT_b_16",
    "mobilenet": "MobileNetV3_l",
    "llama": "Llama_1B",
    "qwen": "Llama_1B",
    "unet": "VGG16BN",
    "ddpm": "VGG16BN",
}
# The allocator's gaps, as a share of the peak, and what the driver and its libraries take.
FRAGMENTS, CONTEXT_BYTES = 0.15, 0.9 * 2**30

Effects = dict[Hashable, float]


class Question(NamedTuple):
    """A case, as the columns of its run, and its footprint."""

    settings: Row
    footprint: Footprint
    # If not, the footprint is a stand-in's, and only other cards' runs of the same case give the scale.
    is_exact: bool = True


def build(row: Row) -> tuple[object, ...]:
    """What a footprint depends on."""
    workload = row["model_hash"] or row["model"], row["input_size"], row["mode"], row["lora"], row["model_args"]
    return *workload, bool(row["checkpointing"]), narrow_weights(row["weight_dtype"]), uses_autocast(row)


def _is_built_alike(first: Row, second: Row) -> bool:
    """Over 16-bit weights, autocast changes little."""
    return build({**first, "autocast_too": None}) == build({**second, "autocast_too": None})


def uses_autocast(row: Row) -> bool:
    return bool(row["autocast_too"] if narrow_weights(row["weight_dtype"]) else evidence.is_16_bit(row["precision"]))


def tabled(row: Row) -> Footprint | None:
    if row["model_hash"] or row["lora"] or row["model_args"] or row["checkpointing"] or row["mode"] != "train":
        return None
    found = reference.footprint_of(row["model"], row["input_size"], row["num_classes"] or 10, uses_autocast(row))
    is_usual = found and narrow_weights(found.counts.weight_dtype) == narrow_weights(row["weight_dtype"])
    return found.footprint if found and is_usual and row["framework"] == "torch" else None


def question(row: Row, asked: Question | None = None) -> Question:
    if footprint := asked.footprint if asked and _is_built_alike(asked.settings, row) else tabled(row):
        return Question(row, footprint, is_exact=not row["score"])
    usual = row["model"] if row["model"] in reference.models() else "GPT2" if row["tokens_per_sample"] else "ResNet50"
    name = next((name for word, name in STAND_INS.items() if word in row["model"].casefold()), usual)
    stand_in = reference.footprint_of(name, None, 10, evidence.is_16_bit(row["precision"]))
    assert stand_in
    return Question(row, stand_in.footprint, is_exact=False)


def _effects(asked: Question, card: Card, parts: dict[str, float]) -> Effects:
    """The spread of each effect that touches this case on this card."""
    row, total, name = asked.settings, sum(parts.values()), device_key(card.driver_name)
    model = row["model_hash"] or row["model"]
    recipe = evidence.is_16_bit(row["precision"]), bool(row["compile"]), bool(row["channels_last"]), row["mode"]
    method = OWN_METHOD if evidence.is_our_step(row["method"]) else row["method"]
    weights: dict[tuple[object, ...], float] = {
        ("card", name): 1,
        ("method", method): 1,
        ("card by method", name, method): 1,
        ("model", model): 1,
        ("model by recipe", model, row["input_size"], recipe): 1,
        ("model by family", model, card.family, recipe): 1,
    }
    if card.maker != "NVIDIA":
        weights["other maker",] = weights["its family", card.family] = 1
    if not asked.is_exact:
        weights[
            "unknown scale",
            build(row),
            method,
            recipe,
            row["batch_size"],
            row["precision"] if not row["score"] else None,
        ] = 1
    for part, seconds in parts.items():
        share, kind = seconds / total, "memory" if part in ("activations", "weights") else part
        weights["part", part] = weights["part by recipe", part, recipe] = share
        weights["model by part", model, part] = share
        for owner in (("part by family", card.family), ("part by card", name)):
            weights[(*owner, kind)] = weights.get((*owner, kind), 0) + share
        if part.startswith("tensor") and card.watts:  # A card with little power for its peak cannot hold its clocks.
            weights["power",] = weights.get(("power",), 0) + share * math.log(
                card.tflops[card.unit_for(None)] / card.watts
            )
    return {effect: weight * SPREADS[str(effect[0])] for effect, weight in weights.items()}


def _useful(found: Sequence[Pool], asked: Question | None) -> list[Pool]:
    """Of a very large database, the asked model's figures and then the latest."""
    found = [figure for figure in found if cards.of(figure.row["device"]) and figure.row["batch_size"]]
    model = asked and asked.settings["model"]
    found.sort(key=lambda figure: (figure.row["model"] == model, figure.row["created_at"] or ""), reverse=True)
    return found[:MOST_FIGURES]


class Speeds:
    def __init__(self, found: Sequence[Pool], asked: Question | None = None) -> None:
        self.figures = _useful(found, asked)
        effects, errors = [], []
        for figure in self.figures:
            card, known = cards.of(figure.row["device"]), question(figure.row, asked)
            assert card
            parts = roofline.parts(known.footprint, card, figure.row)
            effects.append(_effects(known, card, parts))
            errors.append(math.log(_samples(figure.row) / figure.throughput / sum(parts.values())))
        self._columns = {effect: index for index, effect in enumerate(dict.fromkeys(e for own in effects for e in own))}
        self._design = numpy.array([self._vector(own) for own in effects]).reshape(len(effects), len(self._columns))
        self._inverse = numpy.linalg.inv(self._design @ self._design.T + SPREADS["run"] ** 2 * numpy.eye(len(effects)))
        self._weights = self._inverse @ numpy.array(errors)

    def _vector(self, effects: Effects) -> numpy.ndarray:
        vector = numpy.zeros(len(self._columns))
        for effect in effects.keys() & self._columns.keys():
            vector[self._columns[effect]] = effects[effect]
        return vector

    def throughput(self, asked: Question, card: Card) -> Estimate:
        """If the host keeps up. The range is meant to hold four cases in five."""
        parts = roofline.parts(asked.footprint, card, asked.settings)
        effects = _effects(asked, card, parts)
        likeness = self._design @ self._vector(effects)
        variance = sum(s**2 for s in effects.values()) + SPREADS["run"] ** 2 - likeness @ self._inverse @ likeness
        speed = _samples(asked.settings) / sum(parts.values()) / math.exp(likeness @ self._weights)
        reach = math.exp(NormalDist().inv_cdf((1 + RANGE) / 2) * math.sqrt(variance))
        return Estimate(speed, speed / reach, speed * reach)


def _samples(row: Row) -> int:
    return samples_per_step(row["batch_size"], 1, row["accumulation"])


def memory_factor(rows: Iterable[Row], is_compiled: bool) -> float:
    """Measured over guessed peak memory, at the median of our own runs of this kind."""
    ratios = {}
    for row in rows:
        is_ours = row["method"] == OWN_METHOD and row["device_type"] == "cuda" and row["world_size"] == 1
        is_alike = is_ours and bool(row["compile"]) == is_compiled and not why_unranked(row)
        if is_alike and row["peak_memory_bytes"] and build(row) not in ratios and (footprint := tabled(row)):
            ratios[build(row)] = row["peak_memory_bytes"] / roofline.peak_memory(footprint, row)
    return median(ratios.values()) if len(ratios) >= 3 else 1.0


def fits(peak_bytes: float, memory_bytes: int) -> bool:
    return peak_bytes * (1 + FRAGMENTS) + CONTEXT_BYTES <= memory_bytes
