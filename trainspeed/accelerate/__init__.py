"""Changes to a PyTorch model that keep its maths and its `state_dict`. They also work in one's own training.

This package can be called: `model = trainspeed.accelerate(model)`. Importing it loads no torch.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any


def compiler_options(model: Any) -> dict[str, Any]:
    """Options for `torch.compile` that suit an accelerated model. Move it to its device first."""
    from trainspeed.accelerate import rewrites

    return rewrites.compiler_options(model)


class _Callable(ModuleType):
    def __call__(self, model: Any, *, checkpointing: bool = False) -> Any:
        """Gives the model the layers of --fast, in place, and returns it. They pay under `torch.compile`."""
        from trainspeed.accelerate.checkpointing import checkpoint_blocks
        from trainspeed.accelerate.rewrites import rewrite

        if not hasattr(model, "modules"):
            raise TypeError(f"accelerate() takes an nn.Module, not {type(model).__name__}")
        return checkpoint_blocks(rewrite(model)) if checkpointing else rewrite(model)


sys.modules[__name__].__class__ = _Callable
