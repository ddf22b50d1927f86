"""How many steps a script has left at most, where its trainer or its loops say so."""

from __future__ import annotations

import ast
import linecache
import math
import operator
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from trainspeed.worker.watch import growth, places

ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}
# These hand on the items of their first argument.
WRAPPERS = ("enumerate", "tqdm", "track", "iter", "zip")


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    """Of an expression that runs none of the script's code. Raises LookupError for any other."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, ast.Attribute):
        return getattr(_value(node.value, names), "__dict__", {})[node.attr]
    if isinstance(node, ast.BinOp) and {type(sides := _value(node.left, names)), type(_value(node.right, names))} == {
        int
    }:
        return ARITHMETIC[type(node.op)](sides, _value(node.right, names))
    raise LookupError


def _turns(loop: ast.For, names: dict[str, Any]) -> tuple[int, int]:
    """All the turns of the loop, and at most how many of them are left, this one included."""
    items = loop.iter
    while isinstance(items, ast.Call) and items.args and ast.unparse(items.func).rpartition(".")[2] in WRAPPERS:
        items = items.args[0]
    if isinstance(items, ast.Call) and ast.unparse(items.func).rpartition(".")[2] in ("range", "trange"):
        turns = range(*(_value(each, names) for each in items.args))
        now = names.get(loop.target.id) if isinstance(loop.target, ast.Name) else None
        return len(turns), len(turns) - (turns.index(now) if type(now) is int and now in turns else 0)
    if isinstance(items, (ast.Tuple, ast.List)) and not any(isinstance(each, ast.Starred) for each in items.elts):
        return len(items.elts), len(items.elts)
    if isinstance(value := _value(items, names), (DataLoader, list, tuple, range)):
        return len(value), len(value)
    raise LookupError


def _loops(frame: FrameType) -> Iterator[tuple[int, int]]:
    """Those that the frame is in, from the innermost outwards."""
    code, line = frame.f_code, frame.f_lineno
    names = dict(reversed(growth.names_in(frame)))
    loops = [
        node
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
        if isinstance(node, (ast.For, ast.While, ast.ListComp, ast.GeneratorExp))
        and code.co_firstlineno <= node.lineno <= line <= (node.end_lineno or 0)
    ]
    for loop in reversed(loops):
        if not isinstance(loop, ast.For):
            raise LookupError
        yield _turns(loop, names)


def _of_trainer(frame: FrameType) -> float | None:
    """Of transformers or Lightning."""
    library = frame.f_globals.get("__name__", "")
    if not library.endswith((".trainer", ".trainer.trainer")):
        return None
    trainer: Any = dict(growth.names_in(frame)).get("self")
    if library.startswith("transformers.") and hasattr(trainer, "state"):
        return trainer.state.max_steps - trainer.state.global_step
    if "lightning" in library and hasattr(trainer, "global_step"):
        by_epochs = trainer.num_training_batches * trainer.max_epochs if (trainer.max_epochs or -1) > 0 else math.inf
        return (trainer.max_steps if trainer.max_steps > 0 else by_epochs) - trainer.global_step
    return None


def steps() -> float:
    """Is called inside an update. Infinite if it cannot be known."""
    frame: FrameType | None = sys._getframe()
    # The steps in one turn of the loop that is looked at, and those that are left of the turn that it is in.
    whole, left, is_in_loop = 1.0, 1.0, False
    try:
        while frame:
            if not is_in_loop and (of_trainer := _of_trainer(frame)) is not None:
                whole, left, is_in_loop = of_trainer, of_trainer, True
            elif places.is_own(frame.f_code.co_filename):
                for turns, turns_left in _loops(frame):
                    whole, left, is_in_loop = whole * turns, left + whole * (turns_left - 1), True
            frame = frame.f_back
    except (LookupError, TypeError, SyntaxError):
        return math.inf
    return left if is_in_loop else math.inf
