"""Speeds up one training: it is told of the script's steps, and puts the ladder's recipe into effect."""

from __future__ import annotations

import contextlib
import hashlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from trainspeed import stats
from trainspeed.accelerate import compiled_blocks
from trainspeed.spec.switches import SCRIPT_CHANGES
from trainspeed.watch_messages import SETTLED, Place, SpedModel, Speeding, WatchedLoader, WatchedScript
from trainspeed.worker import faults
from trainspeed.worker.torch import parallel
from trainspeed.worker.watch import models, training, weights
from trainspeed.worker.watch.fast import feeding, fusing, graphs, obstacles, remaining, turns
from trainspeed.worker.watch.fast.feeding import Feeder
from trainspeed.worker.watch.fast.ladder import Ladder, Recipe
from trainspeed.worker.watch.fast.model import NONE, RECOMPILES, Changes, Model, with_dependents
from trainspeed.worker.watch.fast.ranks import Ranks

if TYPE_CHECKING:
    from trainspeed.worker.watch.watcher import Watcher

MOST_MODELS, ASK_RANKS_EVERY = 4, 100
# Of the changes that a failed call had, the first of these gets the blame.
RISKIEST_FIRST = ("cuda_graph", "rewrite", "compile", "cudnn_benchmark", "channels_last", "bf16", "tf32", "attention")


def _inside_replicas(module: Any) -> nn.Module:
    """These call their model as any caller does. With several devices, DataParallel calls copies of it."""
    is_known = type(module) in (nn.parallel.DistributedDataParallel, nn.DataParallel)
    return module.module if is_known and len(module.device_ids or ()) <= 1 else module


def _weights(found: Iterable[Model]) -> list[Tensor]:
    modules = (model.module() for model in found)
    # Asking a compiled module whether it is true would raise.
    return weights.of_models(module for module in modules if module is not None)


class Speeder:
    def __init__(self, watcher: Watcher, trained: training.Training) -> None:
        self.watcher, self._training, self._asked = watcher, trained, watcher.asked
        self.device, self.ranks = trained.machine.device, Ranks(trained.number)
        # After the steps in which synchronisations are looked for, which that slows.
        self.first_steps = training.LOOKED_AT.stop if trained.clock else 2
        # By the id of each module.
        self.models: dict[int, Model] = {}
        self._feeder: Feeder | None = None
        self._fusings: WeakKeyDictionary[Any, fusing.Fusing] = WeakKeyDictionary()
        self._optimizer_places: list[Place] = []
        self.model_changes, self._is_fused = NONE, False
        # The changes that are being tried, and why each of those that have failed since the last turn did.
        self.on_trial: list[str] = []
        self.failures: dict[str, str] = {}
        self.is_acting = self.asks_for_gradients = self.keeps_graphs = False
        self._steps, self._began_at, self._marks = 0, perf_counter(), list[turns.Step]()
        self._ladder = Ladder(self)
        self._climbing: Any = self._ladder.climb()
        self._settled_after: int | None = None
        self._fault: str | None = None
        self._stays_alive = False
        self._script_compiles: bool | None = None
        self._described: list[SpedModel] = []
        next(self._climbing)

    def safely(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """A fault of ours ends all changes. The watching and the training go on."""
        try:
            return action(*arguments)
        except Exception as error:
            self._fault = self._fault or faults.one_line(error)
            for change in self._ladder.kept:
                self._ladder.undo(change, f"trainspeed failed with {self._fault}")
            self._end_trials()
            return None

    @property
    def is_trying(self) -> bool:
        return self._climbing is not None

    def stop(self) -> None:
        """An epoch that our workers have begun is still served to its end."""
        self._climbing = None
        self.use(Recipe())
        self.models.clear()
        for each in self._fusings.values():
            each.restore()

    # What the hooks tell.

    def step_ended(self, batches: list[Any], host_s: tuple[float, float], other_work: int, spent: Any) -> None:
        """`host_s` has the seconds in the loader, and in the models and the optimizers."""
        self._steps += 1
        if self._feeder and self._feeder.fault and ("loader" in self.kept or "loader" in self.on_trial):
            self.failures["loader"] = self._feeder.fault
        if self.is_trying:
            self._meet_models_and_loader()
            size, kinds = sum(math.prod(batch[models.SHAPE]) for batch in batches), {kind for kind, _ in spent}
            mark = self._training.clock and self._training.clock.mark()
            causes = ("checkpoints" in kinds, "compiling" in kinds)
            step = turns.Step(perf_counter(), mark, size or 1, *host_s, "restarts" in kinds, other_work, *causes)
            self._marks.append(step)
            try:
                self._climbing.send(step)
            except StopIteration:
                self._end_trials()
            return
        for change, reason in self.failures.items():
            self.ranks.post(change, reason)
        if self._steps % ASK_RANKS_EVERY == 0:
            self.failures |= {change: posted for change in self.kept if (posted := self.ranks.posted(change))}
        if self.failures:
            self._ladder.drop_failed(self.failures)
            self._end_trials()
            if file := self.decisions_file():
                file.unlink(missing_ok=True)

    def _end_trials(self) -> None:
        self._climbing, self._marks, self._settled_after = None, [], self._settled_after or self._steps
        self.use(self._ladder.recipe, is_final=True)
        self.watcher.spend(SETTLED, None, 0.0)

    def _meet_models_and_loader(self) -> None:
        if self._steps == 1:
            found = map(_inside_replicas, self.watcher.models.alive(self.watcher.steps - 1))
            sizes = {each: sum(w.numel() for w in weights.of_models([each]) if w.requires_grad) for each in found}
            for module in sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True)[:MOST_MODELS]:
                known, key = self.models, id(module)
                known[key] = Model(module, self, lambda _, known=known, key=key: known.pop(key, None))  # type: ignore[misc]
        if not self._feeder and self._training.loader:
            for loader in list(self.watcher.settings.loader_places):
                if id(loader) == self._training.loader[0]:
                    self._feeder = Feeder(loader)

    @property
    def feeder(self) -> Feeder | None:
        """While the script keeps its loader."""
        return self._feeder if self._feeder and self._feeder.loader() is not None else None

    def feeder_of(self, key: int) -> Feeder | None:
        return self._feeder if self._feeder and id(self._feeder.loader()) == key else None

    def batch_served(self, key: int, batch: Any, is_first: bool) -> None:
        if not self._ladder.latest and (feeder := self.feeder_of(key)):
            feeder.note_batch(batch, is_first)

    def before_update(self, optimizer: Any, has_closure: bool) -> None:
        if self._is_fused and optimizer in self._fusings:
            self._fusings[optimizer].before_update(optimizer, has_closure)

    def after_update(self, optimizer: Any) -> None:
        if optimizer in self._fusings:
            self._fusings[optimizer].after_update()

    @contextlib.contextmanager
    def backward(self, keeps_graph: bool, makes_graph: bool, accumulates: bool) -> Iterator[None]:
        self.asks_for_gradients |= makes_graph or not accumulates
        self.keeps_graphs |= keeps_graph
        ways = {model: model.latest_way for model in self.models.values() if model.latest_way}
        graphed = (model for model, way in ways.items() if "cuda_graph" in way.changes)
        without_gradients = [each for each in _weights(graphed) if each.grad is None]
        with self.acting(), contextlib.ExitStack() as stack:
            for way in ways.values():
                stack.enter_context(way.surroundings())
            yield
        graphs.copy_gradients(without_gradients)

    # What the models need.

    @contextlib.contextmanager
    def acting(self, is_check: bool = False) -> Iterator[None]:
        """Meanwhile autocast and the compiler are ours, and a model that another one calls is left as it is."""
        if is_check:
            self.watcher.spend("compiling", None, 0.0)
        before, self.is_acting = self.is_acting, True
        try:
            yield
        finally:
            self.is_acting = before

    @staticmethod
    def announce(text: str) -> None:
        """Before a pause that would look like a hang."""
        if not parallel.rank():
            print(f"\ntrainspeed: {text}.", file=sys.stderr, flush=True)

    def graphs(self) -> int:
        return self.watcher.settings.graphs() if self.watcher.settings.graphs else 0

    def failed(self, changes: Changes, reason: str) -> None:
        """They are off from the next call on. The ladder hears of it when the step ends."""
        blamed = [change for change in self.on_trial if change in changes]
        if not blamed or "compile" in blamed:
            blamed = [change for change in RISKIEST_FIRST if change in changes][:1]
        if reason == RECOMPILES:
            blamed = ["compile"]
        self.failures |= dict.fromkeys(blamed, reason)
        self.model_changes -= with_dependents(*blamed)

    # What the ladder needs.

    @property
    def kept(self) -> set[str]:
        return self._ladder.kept

    def settle(self) -> None:
        self._script_compiles = self.graphs() > 0 and self._training.number == 1
        for model in list(self.models.values()):
            model.settle()
            if (module := model.module()) is not None:
                model.by_block = compiled_blocks.suits(module, fewest_weights=1)

    def use(self, recipe: Recipe, is_final: bool = False) -> None:
        self.model_changes, self._is_fused = recipe.changes - {"fused_optimizer"}, "fused_optimizer" in recipe.changes
        if feeder := self._feeder:
            feeder.workers = None if feeder.fault else recipe.workers
            if is_final:
                feeder.let_go()
        for model in list(self.models.values()) if is_final else ():
            model.forget_ways(self.model_changes)
        if is_final and recipe.changes:
            self._described = list(filter(None, map(self._described_model, list(self.models.values()))))

    def seconds_of(self, steps: list[turns.Step]) -> list[float]:
        """Of each of the latest steps. It waits for the card to end the last."""
        ends, self._marks = self._marks[-len(steps) - 1 :], steps[-1:]
        if not (clock := self._training.clock):
            return [end.ended_at - start.ended_at for start, end in pairwise(ends)]
        steps[-1].mark.synchronize()
        return [clock.between(start.mark, end.mark) for start, end in pairwise(ends)]

    def obstacle(self, change: str) -> str | None:
        if change == "loader":
            return self._obstacle_to_loader()
        if change == "fused_optimizer":
            reasons = {each: fusing.obstacle(each) for each in self.watcher.optimizers.in_use()}
            self._fusings.update({each: fusing.Fusing() for each, reason in reasons.items() if not reason})
            self._optimizer_places = [self.watcher.optimizers.known[each].place for each in self._fusings]
            return None if self._fusings else next(iter(reasons.values()))
        for model in (found := list(self.models.values())):
            if reason := obstacles.of(change, model, self):
                model.left |= dict.fromkeys(with_dependents(change), reason)
        if not found:
            return "no call of a model was seen, as when the script compiles a function or uses weights directly"
        if not all(change in model.left for model in found):
            return None
        return "; for another model, ".join(dict.fromkeys(model.left[change] for model in found))

    def _obstacle_to_loader(self) -> str | None:
        if not self.feeder:
            return "the script trains from no DataLoader that it keeps"
        return self.feeder.fault or feeding.obstacle(self.feeder.loader())

    def is_by_block(self) -> bool:
        return all(model.by_block for model in list(self.models.values()))

    def steps_left(self, step_s: float) -> float:
        asked = self._asked
        by_time = (asked.max_time - (perf_counter() - self._began_at)) / step_s if asked.max_time else math.inf
        return min(remaining.steps(), by_time, asked.steps - self.watcher.steps if asked.steps else math.inf)

    def decisions_file(self) -> Path | None:
        """One for each model and machine that this command has trained."""
        shapes = [(each.shape, each.requires_grad) for each in _weights(list(self.models.values()))]
        machine = self._training.machine
        facts = shapes, machine.device.name, machine.host.cores, torch.__version__, self.ranks.count
        name = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        return Path(f"{self._asked.decisions}_{name}.json") if self._asked.decisions else None

    # The report.

    def _described_model(self, model: Model) -> SpedModel | None:
        module, optimizers = model.module(), self.watcher.optimizers
        if module is None or not (changes := self.model_changes.difference(model.left)):
            return None
        own = set(map(id, module.parameters()))
        its = (each for each in optimizers.in_use() if own & set(map(id, weights.of_optimizers([each]))))
        made_at = next((optimizers.known[each].place for each in its), None)
        takes_volumes = any(each.dim() == 5 for each in module.parameters())
        name = self.watcher.settings.model_names.get(module, "model")
        is_on_usual_card = model.device.type == "cuda" and model.device.index == torch.cuda.current_device()
        forms = model.by_block, model.is_dynamic, takes_volumes, is_on_usual_card, model.gives_images
        return SpedModel(name, sorted(changes), made_at, model.place, *forms)

    def with_changes(self, script: WatchedScript) -> WatchedScript:
        """As it runs with what has been kept."""
        kept, loader = self.kept, script.loader
        if loader and (workers := self._ladder.recipe.workers):
            ids = self.feeder.worker_ids() if self.feeder else ()
            self._stays_alive = self.feeder.stays_alive if self.feeder else self._stays_alive
            loader = WatchedLoader(workers.number, workers.pins_memory, self._stays_alive, loader.place, ids)
        return replace(
            script,
            autocast="bf16" if "bf16" in kept else script.autocast,
            setup=replace(script.setup, tf32_matmul=script.setup.tf32_matmul or "tf32" in kept),
            is_compiled="compile" in kept
            or (script.is_compiled if self._script_compiles is None else self._script_compiles),
            is_fused=script.is_fused or "fused_optimizer" in kept,
            loader=loader,
            speeding=self._speeding(),
        )

    def _speeding(self) -> Speeding:
        ladder = self._ladder
        seconds = [time for turn in ladder.own_turns for time in turn.seconds]
        sizes = [size for turn in ladder.own_turns for size in turn.sizes]
        why = "it could not be timed" if self._settled_after else "the script ended first"
        if self._fault:
            why = f"trainspeed failed with {self._fault}"
        return Speeding(
            kept=[name for name in SCRIPT_CHANGES if name in self.kept],
            gains=list(ladder.gains),
            dropped={name: ladder.dropped.get(name, why) for name in SCRIPT_CHANGES if name not in self.kept},
            own_rate=sum(seconds) / sum(sizes) if seconds else None,
            own_margin=stats.ratio_margin(seconds, sizes),
            latest_rate=ladder.latest and ladder.latest.own.rate,
            lost_s=ladder.lost_s,
            settled_after=self._settled_after,
            is_from_cache=ladder.is_from_cache,
            models=self._described if ladder.recipe.changes else [],
            optimizer_places=self._optimizer_places,
        )
