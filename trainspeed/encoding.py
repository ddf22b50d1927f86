"""A message between processes as one line of JSON."""

from __future__ import annotations

import json
from dataclasses import is_dataclass
from typing import Any

from trainspeed import protocol, watch_messages
from trainspeed.machine import Device, Host, Software
from trainspeed.spec.plan import Layout, Recipe, Workload

_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        Device,
        Host,
        Software,
        Workload,
        Recipe,
        Layout,
        *vars(protocol).values(),
        *vars(watch_messages).values(),
    )
    if isinstance(kind, type) and is_dataclass(kind)
}


def _tagged(value: Any) -> dict[str, Any]:
    if isinstance(value, frozenset):
        return {"@": "frozenset", "items": sorted(value)}
    if type(value).__name__ not in _TYPES:
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return {"@": type(value).__name__, **vars(value)}


def _untagged(fields: dict[str, Any]) -> Any:
    if "@" not in fields:
        return fields
    kind = fields.pop("@")
    return frozenset(fields["items"]) if kind == "frozenset" else _TYPES[kind](**fields)


def encode(message: object) -> str:
    return json.dumps(message, default=_tagged)


def decode(text: str | bytes) -> Any:
    return json.loads(text, object_hook=_untagged)
