"""The way into the engine for every public function that takes a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lens_probes.engine.runner import RunOptions
from lens_probes.models import guard, uploads
from lens_probes.models.network import Model
from lens_probes.models.wrapping import wrap
from lens_probes.public import Function, public


def uses_model(function: Function) -> Function:
    """Like `public`, for a function with an argument `model`, which it holds during the call."""
    return public(function, options=RunOptions, around=lambda given: holding(given.get("model")))


@contextmanager
def holding(model: Model) -> Iterator[None]:
    """Keep other threads off the model, and leave it as it was found."""
    wrap(model)  # Says what is wrong with anything that is not a supported model.
    gradients_on = torch.is_grad_enabled()
    with (
        guard.exclusive(model),
        model.embed.register_forward_pre_hook(guard.ThisThreadOnly(), prepend=True),
        # Tensors that are made in inference mode cannot take part in a later gradient pass.
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients_on),
    ):
        uploads.forget(model)  # A call within a study, such as `prune`, needs the memory.
        try:
            yield
        finally:
            uploads.forget(model)
