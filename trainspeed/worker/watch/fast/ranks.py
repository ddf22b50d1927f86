"""The ranks of a job decide alike. They talk through its store, since a collective could cross one of the script's."""

from __future__ import annotations

import json
import os
from datetime import timedelta
from typing import Any

import torch

from trainspeed.worker.torch import parallel

PATIENCE = timedelta(seconds=30)


class Ranks:
    def __init__(self, training: int) -> None:
        self.count = torch.distributed.get_world_size() if parallel.has_joined() else 1
        self._start = f"trainspeed/fast/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{training}"
        self._rounds = 0

    @property
    def _store(self) -> Any:
        return torch.distributed.distributed_c10d._get_default_store()

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value. All must call this after the same update. Raises if one does not."""
        if self.count == 1:
            return [value]
        self._rounds += 1
        keys = [f"{self._start}/{self._rounds}/{rank}" for rank in range(self.count)]
        self._store.set(keys[parallel.rank()], json.dumps(value))
        self._store.wait(keys, PATIENCE)
        return [json.loads(self._store.get(key)) for key in keys]

    def first_reason(self, reason: str | None) -> str | None:
        return next(filter(None, self.gather(reason)), None)

    def post(self, change: str, reason: str) -> None:
        """A change has failed here, after all had agreed on it."""
        if self.count > 1:
            self._store.set(f"{self._start}/{change}", reason)

    def posted(self, change: str) -> str | None:
        key = f"{self._start}/{change}"
        return self._store.get(key).decode() if self.count > 1 and self._store.check([key]) else None
