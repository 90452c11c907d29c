"""The output head as a linear function of the residual stream, with the final norm's scale frozen."""

from __future__ import annotations

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lens_probes.models.network import Network


def logit_directions(
    net: Network, resid: Float[Tensor, "row d_model"], tokens: Int[Tensor, "row"]
) -> Float[Tensor, "row d_model"]:
    """The vector v with logit(token) = v · resid + a constant, at each row's own norm scale.

    The norm is taken apart by feeding it three vectors, which serves LayerNorm, RMSNorm and their folded forms.
    """
    if (getattr(net.cfg, "output_logits_soft_cap", None) or 0) > 0:
        raise ValueError(f"{net.name} caps its logits, so they are not a sum of direct effects.")
    resid = resid.float()
    # Zeros give the norm's bias. A constant vector gives the same if the norm centres its input.
    # Alternating signs have mean 0 and variance 1, so they give the gain.
    signs = 1 - 2 * (torch.arange(resid.shape[1], device=resid.device) % 2).float()
    trial_inputs = torch.stack([0 * signs, 100 * signs.abs(), 100 * signs])
    bias, of_constant, of_signs = net.normalise(trial_inputs).float().to(resid.device)
    gain = (of_signs - bias) * signs
    centred = (of_constant - bias).abs().max() < 0.1 * gain.abs().max()
    if centred:
        resid = resid - resid.mean(-1, keepdim=True)
    scale = (resid.square().mean(-1, keepdim=True) + net.cfg.eps).sqrt()
    direction = net.model.W_U.detach().T[tokens].float().to(resid.device) * gain / scale
    return direction - direction.mean(-1, keepdim=True) if centred else direction
