"""The rewrites that are made in the compiler's graphs.

Only there can one see that an operation feeds nothing but the next, and a loss is usually outside the model.
"""

from __future__ import annotations

from collections.abc import Callable
from inspect import getfile
from typing import Any

from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph

from trainspeed.accelerate import gradients, loss, loss_kernels, nodes, pointwise, storing, widening, widening_kernels


class Pass(CustomGraphPass):
    def __init__(self, *steps: Callable[[Graph], None]) -> None:
        self.steps = steps

    def __call__(self, graph: Graph) -> None:
        for step in self.steps:
            step(graph)

    def uuid(self) -> bytes:
        """The compiler's cache is kept for as long as this stays the same."""
        modules = (gradients, loss, loss_kernels, nodes, pointwise, storing, widening, widening_kernels)
        files = tuple(map(getfile, modules))
        return get_hash_for_files(files, " ".join(step.__name__ for step in self.steps))


def options(model: nn.Module) -> dict[str, Any]:
    forward = [loss.fuse_losses, widening.fuse_batch_norms, storing.relus_from_their_inputs]
    if any(isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1 for layer in model.modules()):
        forward.append(pointwise.as_products)
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    return (storing.HANDS_OFF if has_batch_norm else {}) | {
        "pre_grad_custom_pass": Pass(*forward),
        "joint_custom_post_pass": Pass(storing.keep_norms_inputs, storing.find_scales_once),
        "post_grad_custom_post_pass": Pass(
            gradients.add_embeddings_in_place,
            gradients.skip_casts,
            storing.sum_where_made,
            storing.choose_what_to_store,
            storing.store_rotations,
            nodes.shorten_kernel_names,
        ),
    }
