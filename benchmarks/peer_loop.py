"""The process in which a peer trains. `peers.py` starts it with the settings as a JSON argument.

A request that names a variant of the peer is answered with its seconds per step. The request
"memory" is answered with the peak memory of the steps that were timed last, in GiB.
"""

from __future__ import annotations

import json
import sys
from importlib import import_module
from typing import Any

import torch
from common import GIB
from sides import serve


def main(settings: dict[str, Any]) -> None:
    module_name = f"peer_loops.{settings.pop('loop')}"
    # A library may print while the loop is built. `serve` redirects that, so it is built there.
    loop = None

    def answer(request: str) -> float:
        nonlocal loop
        if request == "memory":
            return torch.cuda.max_memory_allocated() / GIB
        loop = loop or import_module(module_name).Loop(settings)
        return loop.seconds_per_step(request)

    serve(answer)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
