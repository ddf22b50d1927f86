"""Turns a model's dropout off, so that two runs of it can be compared."""

from __future__ import annotations

import inspect

from torch import nn

DROP_RATES = ("dropout", "attention_dropout", "drop_prob", "drop_rate")


def turn_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        kind = type(module).__name__
        for name in ("p",) if "Dropout" in kind or kind == "StochasticDepth" else DROP_RATES:
            if isinstance(inspect.getattr_static(module, name, None), float):  # diffusers warns of a plain lookup.
                setattr(module, name, 0.0)
