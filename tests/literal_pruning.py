"""Magnitude, Wanda and SparseGPT as their authors state them, on a plain Hugging Face model.

Nothing here is shared with the package. It is the tests' oracle and the benchmark's baseline.
"""

import contextlib

import torch
from transformers.pytorch_utils import Conv1D


def lowest_of_groups(scores, n, m):
    groups = scores.reshape(len(scores), -1, m)
    lowest = groups.sort(dim=-1, stable=True).indices[..., :n]
    return (
        torch.zeros_like(groups, dtype=torch.bool).scatter_(-1, lowest, True).reshape(scores.shape)
    )


def up_to_threshold(scores, sparsity):
    return scores <= scores.flatten().sort().values[int(sparsity * scores.numel())]


def magnitude(weight, _, sparsity):
    if isinstance(sparsity, tuple):
        return weight.masked_fill(lowest_of_groups(weight.abs(), *sparsity), 0)
    return weight.masked_fill(up_to_threshold(weight.abs(), sparsity), 0)


def wanda(weight, squares, sparsity):
    scores = weight.abs() * squares.sqrt()
    if isinstance(sparsity, tuple):
        return weight.masked_fill(lowest_of_groups(scores, *sparsity), 0)
    return weight.scatter(
        1, scores.sort(dim=1, stable=True).indices[:, : int(sparsity * weight.shape[1])], 0
    )


def sparsegpt(weight, hessian, sparsity):
    w, h = weight.clone(), hessian.clone()
    dead = h.diagonal() == 0
    h[dead, dead] = 1
    w[:, dead] = 0
    h.diagonal().add_(0.01 * h.diagonal().mean())
    u = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(h)), upper=True)
    for first in range(0, w.shape[1], 128):
        last = min(first + 128, w.shape[1])
        block, own = w[:, first:last].clone(), u[first:last, first:last]
        errors, mask = torch.zeros_like(block), torch.zeros_like(block, dtype=torch.bool)
        if not isinstance(sparsity, tuple):
            mask = up_to_threshold(block**2 / own.diagonal() ** 2, sparsity)
        for j in range(last - first):
            if isinstance(sparsity, tuple) and j % sparsity[1] == 0:
                group = slice(j, j + sparsity[1])
                mask[:, group] = lowest_of_groups(
                    block[:, group] ** 2 / own.diagonal()[group] ** 2, *sparsity
                )
            errors[:, j] = block[:, j] * mask[:, j] / own[j, j]
            block[:, j:] -= errors[:, j, None] @ own[None, j, j:]
        w[:, first:last] = block.masked_fill(mask, 0)
        w[:, last:] -= errors @ u[first:last, last:]
    return w


def blocks_of(model):
    count = model.config.get_text_config().num_hidden_layers
    return next(
        m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == count
    )


def block_calls(model, tokens):
    """Each block's arguments in an ordinary pass."""
    calls = []
    with contextlib.ExitStack() as stack:
        for block in blocks_of(model):
            stack.enter_context(
                block.register_forward_pre_hook(
                    lambda m, a, k: calls.append((a, k)), with_kwargs=True
                )
            )
        model.base_model(tokens, use_cache=False)
    return calls


def first_input(model, tokens):
    found = []

    def leave(module, args):
        found.append(args[0])
        raise StopIteration

    with blocks_of(model)[0].register_forward_pre_hook(leave), contextlib.suppress(StopIteration):
        model.base_model(tokens, use_cache=False)
    return found[0]


@torch.no_grad()
def prune(model, method, tokens, sparsity, batch=4):
    """Prune in place: collect with the block dense, prune, and run the pruned block again."""
    batches = tokens.split(batch)
    states, calls = [first_input(model, own) for own in batches], block_calls(model, batches[0])
    for block, (args, kwargs) in zip(blocks_of(model), calls, strict=True):
        linears = [m for m in block.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
        totals = dict.fromkeys(linears, 0)

        def collect(module, inputs, totals=totals):
            x = inputs[0].reshape(-1, inputs[0].shape[-1]).float()
            totals[module] += (
                2 / len(tokens) * (x.T @ x) if method == "sparsegpt" else (x**2).sum(0)
            )

        with contextlib.ExitStack() as stack:
            for module in linears:
                stack.enter_context(module.register_forward_pre_hook(collect))
            for state in states:
                block(state, *args[1:], **kwargs)
        for module in linears:
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            weight.copy_(globals()[method](weight.contiguous().float(), totals[module], sparsity))
        states = [block(state, *args[1:], **kwargs) for state in states]
        states = [state[0] if isinstance(state, tuple) else state for state in states]
    return model


@torch.no_grad()
def prune_heads(model, tokens, sparsity):
    """Wanda-sp in place, with a whole forward pass for each layer. Returns the removed heads."""
    n_heads, removed = model.config.num_attention_heads, []
    for layer, block in enumerate(blocks_of(model)):
        names = ("attn.c_proj", "self_attn.o_proj", "attention.dense")
        output = next(module for name, module in block.named_modules() if name in names)
        seen = []
        with output.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0])):
            model(tokens)
        x = seen[0].flatten(0, 1)
        weight = output.weight.T if isinstance(output, Conv1D) else output.weight
        channels = [x[:, j].norm() * weight[:, j].abs().mean() for j in range(x.shape[1])]
        width = len(channels) // n_heads
        scores = [sum(channels[h * width : (h + 1) * width]) for h in range(n_heads)]
        for head in sorted(
            sorted(range(n_heads), key=scores.__getitem__)[: int(sparsity * n_heads)]
        ):
            weight[:, head * width : (head + 1) * width] = 0
            removed.append((layer, head))
    return removed
