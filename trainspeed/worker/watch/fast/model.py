"""One of the script's models. Its calls in training run with the changes that are on, once those have been checked."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.hooks import RemovableHandle

from trainspeed.accelerate import torch_private
from trainspeed.accelerate.checkpointing import HOOKS_THAT_MAY_REPEAT, recomputation
from trainspeed.worker import faults
from trainspeed.worker.torch.switches import channels_last
from trainspeed.worker.watch import inputs, places
from trainspeed.worker.watch.fast import graphs, surroundings
from trainspeed.worker.watch.fast.check import Check, Refused, nodes_behind
from trainspeed.worker.watch.fast.saved_buffers import SavedBuffers

if TYPE_CHECKING:
    from trainspeed.worker.watch.fast.speeder import Speeder

Changes = frozenset[str]
NONE: Changes = frozenset()
COMPILED = frozenset({"compile", "rewrite", "cuda_graph"})
# These take long for each new shape.
FOR_KNOWN_SHAPES = COMPILED | {"cudnn_benchmark"}
# A shape is worth them from this many calls on. An epoch's short last batch seldom is.
COMMON_SHAPE, MOST_SHAPES = 100, 1000
MOST_FORMS, MOST_RECOMPILES = 8, 4
RECOMPILES = "it was compiled again and again"
# After these, a result is close to 0 or 1, where 16 bits would round it to just that.
SATURATING, KEEP_VALUES = ("SigmoidBackward",), ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Clone", "Slice")


def with_dependents(*changes: str) -> Changes:
    """These, and those that cannot be had without one of them."""
    return COMPILED.union(changes) if "compile" in changes else frozenset(changes)


def has_hooks(module: nn.Module) -> bool:
    """Of the script's own. They would see our types and layouts, and would run in our checks."""
    hooks = [hook for layer in module.modules() for hook in torch_private.hooks_on(layer)]
    modules = (str(getattr(hook, "__module__", None)) for hook in (*hooks, *torch_private.hooks_on_all_modules()))
    return not all(name.startswith((*HOOKS_THAT_MAY_REPEAT, "transformers.", "peft.")) for name in modules)


def _is_probability(result: Tensor) -> bool:
    node: Any = result.grad_fn
    while node and node.name().startswith(KEEP_VALUES):
        node = node.next_functions[0][0]
    return bool(node and node.name().startswith(SATURATING))


def _has_cache(result: Any) -> bool:
    """A decoder's, for generating. transformers has given it several names."""
    parts = dict.values(result) if isinstance(result, dict) else result if isinstance(result, tuple) else ()
    return any(type(part).__name__.endswith("Cache") for part in parts)


def _uses_cudnn_attention(results: list[Tensor]) -> bool:
    return any(node.name().startswith("ScaledDotProductCudnn") for node in nodes_behind(results))


def _tensors(call: Any) -> list[Tensor]:
    return [each for _, each in inputs.tensors_in(call) if type(each) is Tensor and not each.is_nested]


def _shapes(tensors: list[Tensor]) -> tuple[torch.Size, ...]:
    return tuple(each.shape for each in tensors)


def _is_channels_first(tensor: Tensor) -> bool:
    return tensor.dim() in (4, 5) and tensor.is_floating_point() and tensor.is_contiguous()


def _as_images(tensor: Tensor) -> Tensor:
    return channels_last(tensor) if tensor.is_floating_point() else tensor


class Way:
    """How one form of call runs under some changes."""

    def __init__(self, changes: Changes, compiled: surroundings.Compiled | None, device: str) -> None:
        self.changes, self._compiled, self._device = changes, compiled, device
        # The type of each result as the script has it, and whether it is contiguous.
        self.result_forms: list[tuple[torch.dtype, bool] | None] = []
        self.shapes: set[Any] = set()

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        """For the backward pass too, in which checkpointed blocks run again."""
        with contextlib.ExitStack() as stack:
            if "tf32" in self.changes:
                stack.enter_context(surroundings.tf32())
            if "attention" in self.changes:
                stack.enter_context(surroundings.attention_without_cudnn())
            if "cudnn_benchmark" in self.changes:
                stack.enter_context(surroundings.cudnn_benchmark())
            if self._compiled:
                stack.enter_context(self._compiled.settings())
                stack.enter_context(self._compiled.lent())
            yield

    def call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if "channels_last" in self.changes:
            args, kwargs = tree_map_only(Tensor, _as_images, (args, kwargs))
        if "cuda_graph" in self.changes:
            graphs.before_call()
        with torch.autocast(self._device, torch.bfloat16) if "bf16" in self.changes else contextlib.nullcontext():
            result = (self._compiled.call if self._compiled else torch_private.call_uncompiled)(module, args, kwargs)
        if "cuda_graph" in self.changes:
            result = graphs.copied(result)
        return self._as_the_script_has_it(result)

    def _as_the_script_has_it(self, result: Any) -> Any:
        parts, structure = tree_flatten(result)
        restored = list(parts)
        for index, (part, form) in enumerate(zip(parts, self.result_forms, strict=True)):
            if form and part.dtype != form[0]:
                restored[index] = part.to(form[0])
            if form and form[1] and type(part) is Tensor:
                restored[index] = restored[index].contiguous()
        is_same = all(new is old for new, old in zip(restored, parts, strict=True))
        return result if is_same else tree_unflatten(restored, structure)


class Model:
    """It does not keep its module alive."""

    def __init__(self, module: nn.Module, speeder: Speeder, forget: Callable[[Any], object]) -> None:
        self.module, self._speeder = weakref.ref(module, forget), speeder
        self.device = next(module.parameters()).device
        # Why it must go without a change that other models may have.
        self.left: dict[str, str] = {}
        # What its calls showed before anything was changed.
        self.shapes, self._modes = Counter[Any](), Counter[bool]()
        self.place: str | None = None
        self.gives_probabilities = self.gives_cache = self.is_under_autocast = self.takes_images = False
        self.gives_images = self.has_cudnn_attention = False
        self.passes_of_results: list[list[set[int]]] = []
        # Set once those have been seen.
        self.is_dynamic = self.by_block = False
        self._trains_in: bool | None = None
        self._usual_shapes: set[Any] = set()
        # None for a form that runs as it was written.
        self._ways: dict[tuple[Changes, Any], Way | None] = {}
        self._compiled: dict[Changes, surroundings.Compiled] = {}
        self.latest_way: Way | None = None
        self._buffers: SavedBuffers
        self._recompiles, self._hooks_made = 0, RemovableHandle.next_id

    def settle(self) -> None:
        """From now on it may be changed. Some scripts train in eval mode."""
        self._trains_in = self._modes[True] >= self._modes[False]
        calls = sum(self.shapes.values())
        self._usual_shapes = {shape for shape, count in self.shapes.items() if count > max(1, calls / 8)}
        self.is_dynamic = sum(self.shapes[shape] for shape in self._usual_shapes) < 0.8 * calls

    def forget_ways(self, kept: Changes) -> None:
        self._ways = {key: way for key, way in self._ways.items() if key[0] <= kept}
        self._compiled = {changes: each for changes, each in self._compiled.items() if changes <= kept}

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        speeder, way = self._speeder, None
        if torch.is_grad_enabled() and not speeder.is_acting:
            self.latest_way, way = None, speeder.safely(self._way_for, module, args, kwargs)
        if way:
            result, error = self._attempt(way, module, args, kwargs)
            if error is None:
                return result
        try:
            result = module._wrapped_call_impl(*args, **kwargs)
        except BaseException as own:
            own.__traceback__ = own.__traceback__ and own.__traceback__.tb_next
            raise
        if way:  # The script's own call has not failed, so the fault was ours.
            speeder.failed(way.changes, str(error))
        elif self._trains_in is None and torch.is_grad_enabled():
            speeder.safely(self._note, module, (args, kwargs), result)
        return result

    def _note(self, module: nn.Module, call: Any, result: Any) -> None:
        tensors = _tensors(call)
        self.shapes[_shapes(tensors)] += 1
        self._modes[module.training] += 1
        self.place = self.place or places.current()
        results = [each for _, each in inputs.tensors_in(result) if isinstance(each, Tensor)]
        self._follow_gradients([each for each in results if each.requires_grad])
        self.gives_probabilities |= any(map(_is_probability, results))
        self.has_cudnn_attention = self.has_cudnn_attention or (
            self._modes.total() <= 2 and _uses_cudnn_attention(results)
        )
        self.gives_cache |= _has_cache(result)
        self.gives_images |= any(map(_is_channels_first, results))
        self.is_under_autocast |= torch.is_autocast_enabled(self.device.type)
        self.takes_images |= any(map(_is_channels_first, tensors))

    def _follow_gradients(self, results: list[Tensor]) -> None:
        """Notes in which backward passes each of several results gets its gradient."""
        if len(results) > 1:
            watcher = self._speeder.watcher
            self.passes_of_results.append(passes := [set[int]() for _ in results])
            for result, its in zip(results, passes, strict=True):
                result.register_hook(lambda _, its=its: its.add(watcher.activity))

    def _way_for(self, module: nn.Module, args: Any, kwargs: Any) -> Way | None:
        changes = self._speeder.model_changes.difference(self.left)
        if not changes or module.training != self._trains_in or not torch_private.runs_plainly():
            return None
        if torch._C._autograd._top_saved_tensors_default_hooks(True):  # such as a checkpoint around the whole model
            return None
        if self._hooks_made != RemovableHandle.next_id:
            if has_hooks(module):
                return None
            self._hooks_made = RemovableHandle.next_id
        parts, structure = tree_flatten((args, kwargs))
        tensors = _tensors((args, kwargs))
        shape = _shapes(tensors)
        if shape in self.shapes or len(self.shapes) < MOST_SHAPES:
            self.shapes[shape] += 1
        # A block that the script checkpoints must run alike in both passes, whatever other call comes between.
        if not (self.is_dynamic or self.by_block or shape in self._usual_shapes or self.shapes[shape] >= COMMON_SHAPE):
            changes -= FOR_KNOWN_SHAPES
        # Compiled code has no second derivative, and a gradient penalty takes one of such an input.
        if any(each.requires_grad and each.is_leaf for each in tensors):
            changes -= COMPILED
        if has_autocast := torch.is_autocast_enabled(self.device.type):
            changes -= {"bf16"}
        key = changes, (structure, has_autocast, *map(_kind, parts))
        if changes and key not in self._ways and sum(each == changes for each, _ in self._ways) < MOST_FORMS:
            self._ways[key] = self._checked(changes, module, args, kwargs)
        if way := self._ways.get(key):
            if shape not in way.shapes:
                self._buffers = SavedBuffers(module)
            self._buffers.save()
        return way

    def _checked(self, changes: Changes, module: nn.Module, args: Any, kwargs: Any) -> Way | None:
        speeder = self._speeder
        try:
            with speeder.acting(is_check=True):
                if (compiled := changes & COMPILED) and compiled not in self._compiled:
                    speeder.announce("compiling the model, which can take a minute or two; then the training goes on")
                    self._compiled[compiled] = surroundings.Compiled(module, compiled, self.by_block, self.is_dynamic)
                way = Way(changes, self._compiled.get(compiled), self.device.type)
                check = Check(module, args, kwargs)
                way.result_forms = check.own.result_forms
                rounds_to = torch.bfloat16 if "bf16" in changes else torch.float16
                # A graph is recorded only at its second call.
                check.hold(way.call, way.surroundings, rounds_to, calls=2 if "cuda_graph" in changes else 1)
            return way
        except Exception as error:
            speeder.failed(changes, _reason(error))
        return None

    def _attempt(self, way: Way, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, str | None]:
        """Its result, or why it failed. A call that fails is made again, so it must not count in running statistics."""
        speeder, shape = self._speeder, _shapes(_tensors((args, kwargs)))
        set_back = [] if shape in way.shapes else recomputation.random_states({self.device})
        graphs_before = speeder.graphs()
        try:
            with speeder.acting(), way.surroundings():
                result = way.call(module, args, kwargs)
        except Exception as error:
            for action in set_back:
                action()
            self._buffers.restore()
            return None, _reason(error)
        if len(way.shapes) < MOST_SHAPES:
            way.shapes.add(shape)
        self.latest_way, self._recompiles = way, self._recompiles + (speeder.graphs() != graphs_before)
        if self._recompiles > MOST_RECOMPILES:
            self._recompiles = 0
            speeder.failed(way.changes & COMPILED, RECOMPILES)
        return result, None


def _kind(part: Any) -> Any:
    if isinstance(part, Tensor):
        return type(part), part.dtype, part.dim(), part.requires_grad
    return part if isinstance(part, (bool, str)) else type(part)


def _reason(error: Exception) -> str:
    if isinstance(error, Refused):
        return str(error)
    if "RecompileLimit" in type(error).__name__:
        return RECOMPILES
    return "it ran out of memory" if faults.is_out_of_memory(error) else f"it raised {faults.one_line(error)}"
