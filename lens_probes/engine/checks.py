"""Try each shortcut on a few tokens before trusting it on a model. A hook that fires proves nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lens_probes.data.tokens import Item
from lens_probes.engine.batches import Batch
from lens_probes.engine.passes import capture, plain_passes
from lens_probes.engine.plan import Edit, Plan
from lens_probes.engine.replay import Replay
from lens_probes.engine.steps import cached_steps, uncached_steps
from lens_probes.models import user_hooks
from lens_probes.models.network import Model, Network

_ITEMS = [Item.of(ids) for ids in ([11, 12, 13, 14, 15], [11, 12, 21], [31, 12, 13, 41, 42, 43])]
_FLAGS = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")
_verdicts: WeakKeyDictionary[Model, dict[Hashable, bool]] = WeakKeyDictionary()


class Checks:
    """Each check runs once per model and configuration, when it is first needed."""

    def __init__(self, net: Network) -> None:
        self.net = net
        flags = tuple(getattr(net.cfg, flag, None) for flag in _FLAGS)
        self._state = (net.dtype, net.device, getattr(net.model, "compatibility_mode", None), flags)

    def causal(self) -> bool:
        """A later token does not change an earlier position."""

        def check() -> bool:
            resid = self.net.run_blocks(torch.tensor([[11, 12, 13], [11, 12, 23]]))
            if not resid.isfinite().all():
                raise FloatingPointError(
                    f"{self.net.name} computes NaN or infinity in {self.net.dtype}. "
                    "Check its weights, or load it in bfloat16 or float32."
                )
            return self._close(resid[0, :2], resid[1, :2])

        return self._once("causal", check, strict=True)

    def lens(self) -> bool:
        """The final norm and head on the last residual give the model's output."""

        def check() -> bool:
            (state,) = plain_passes(
                self.net, Batch(_ITEMS[:1], share=False), [Plan()], (), whole=True
            )
            return self._close(self.net.unembed(state.final), state.logits())

        return self._once("lens", check)

    def require_lens(self) -> None:
        if not self.lens():
            raise ValueError(
                f"The final norm and head of {self.net.name} do not reproduce its output, so a "
                "lens would be wrong."
            )

    def writes(self, site: str) -> bool:
        """What an edit writes at this site reaches the output."""

        def shuffle(values: Tensor, frame: object) -> Tensor:
            noise = torch.arange(values.numel(), device=values.device).view(values.shape) % 3
            return values + noise.to(values.dtype)

        def check() -> bool:
            plans = [Plan(), Plan((Edit(0, site, "check", shuffle),))]
            clean, edited = plain_passes(self.net, Batch(_ITEMS[:1], share=False), plans, ())
            return not torch.equal(clean.final, edited.final)

        return self._once(site, check)

    def replays(self) -> bool:
        """Calling the blocks one by one equals a forward pass."""

        def check() -> bool:
            first, second = torch.tensor([[11, 12, 13]]), torch.tensor([[21, 22, 23]])
            blocks, _ = capture(self.net, first)
            _, inputs = capture(self.net, second, keep_inputs=True)
            return all(
                self._close(block(before), after)
                for block, before, after in zip(blocks, inputs, inputs[1:], strict=False)
            )

        return self._once("replays", check)

    def fast(self) -> bool:
        """Packed tokens and replayed blocks give the plain path's states, under edits too."""

        def check() -> bool:
            layer = max(self.net.n_layers - 2, 0)
            edits = [
                Edit(layer, "z", 1, lambda z, frame: z / 2),
                Edit(layer, "z", 2, lambda z, frame: -z),
            ]
            plans = [Plan(), *(Plan((edit,)) for edit in edits)]
            fast = Replay(self.net, Batch(_ITEMS, share=True), plans, ()).passes(budget=100)
            plain = plain_passes(self.net, Batch(_ITEMS, share=False), plans, ())
            return all(
                self._close(a.per_read(a.final), b.per_read(b.final))
                for a, b in zip(fast, plain, strict=True)
            )

        return self._once("fast", check)

    def caches(self) -> bool:
        """Left-padded decoding with the key-value cache equals running everything again."""

        def check() -> bool:
            items = [replace(item, draw=i) for i, item in enumerate(_ITEMS)]
            cached = cached_steps(self.net, items, Plan(), share=self.fast())
            plain = uncached_steps(self.net, items, Plan(), whole=False)
            try:
                first = self._close(next(cached), next(plain))
                return first and self._close(
                    cached.send({0: 51, 1: 52}), plain.send({0: 51, 1: 52})
                )
            finally:
                cached.close()

        return self._once("caches", check)

    def _once(self, name: str, check: Callable[[], bool], *, strict: bool = False) -> bool:
        verdicts = _verdicts.setdefault(self.net.model, {})
        if (self._state, name) not in verdicts:
            try:
                with self.net.evaluating(), user_hooks.bare(self.net):
                    verdicts[self._state, name] = check()
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception:  # An unknown architecture can fail a shortcut in any way at all.
                if strict:
                    raise
                verdicts[self._state, name] = False
        return verdicts[self._state, name]

    def _close(self, ours: Tensor, theirs: Tensor) -> bool:
        tolerance = 0.05 if self.net.dtype.itemsize < 4 else 2e-4
        ours, theirs = ours.float(), theirs.float().to(ours.device)
        return ours.shape == theirs.shape and bool(
            (ours - theirs).norm() <= tolerance * theirs.norm()
        )
