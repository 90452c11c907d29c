"""Results with known effects, which need no model."""

from pathlib import Path

import numpy as np
import pandas as pd

import lens_probes as lp

STORED = Path(__file__).parents[1] / "stored" / "format-1"
FOLDERS = sorted(path.parent.name for path in STORED.glob("*/result.json"))


def stored(folder):
    return lp.load_result(STORED / folder)


def lens(effects, *, n=40, n_layers=4, noise=0.02, seed=0):
    """Each condition adds its effect, and some noise, to the clean probability at every layer."""
    rng = np.random.default_rng(seed)
    example, layer = np.indices((n, n_layers)).reshape(2, -1)
    clean = rng.uniform(0.3, 0.7, n)[example] * (layer + 1) / n_layers
    probs = {"clean": clean}
    probs |= {name: clean + by + rng.normal(0, noise, len(clean)) for name, by in effects.items()}
    labels = {"task": "t", "example": example, "layer": layer, "site": "post"}
    frames = [
        pd.DataFrame({"condition": name, **labels, "prob": prob, "delta_p": 100 * (prob - clean)})
        for name, prob in probs.items()
    ]
    rows = pd.concat(frames, ignore_index=True)
    rows = rows.assign(correct=rows["prob"] > 0.4, rank=1 / rows["prob"].abs(), logit_diff=np.nan)
    return lp.Result("lens", rows)


def scores(losses, *, n=200, seed=0):
    """Rows of `evaluate`, in which each condition loses its share of the clean model's hits."""
    rng = np.random.default_rng(seed)
    clean = rng.random(n) < 0.7
    frames = [
        pd.DataFrame({"condition": name, "task": "t", "example": range(n)}).assign(
            correct=clean & (rng.random(n) >= lost)
        )
        for name, lost in ({"clean": 0} | losses).items()
    ]
    return pd.concat(frames, ignore_index=True)


def comparison(series=("attributed", "least important")):
    """Two prunings, random heads, and series of up to five heads that cost less and less."""
    points = [("clean", "clean", None, None, 0, 0)]
    points += [
        (name, name, None, None, 0, by) for name, by in (("wanda", 0.1), ("sparsegpt", 0.06))
    ]
    costs = {name: 0.05 / 8**place for place, name in enumerate(series)}
    points += [
        (f"{name}: {operation} {site} ×{size}", name.strip(" 12"), operation, site, size, size * by)
        for name, by in (costs | {"random 1": 0.002, "random 2": 0.012}).items()
        for operation in ("scale", "mean")
        for site in "qz"
        for size in range(1, 6)
    ]
    columns = ["condition", "series", "operation", "site", "n_heads", "lost"]
    about = pd.DataFrame(points, columns=columns).assign(share_changed=0.0)
    rows = scores(dict(zip(about["condition"][1:], about["lost"][1:], strict=True)))
    chance = pd.DataFrame({"task": ["t"], "chance": [0.25]})
    return lp.Result("compare", rows.merge(about.drop(columns="lost")), tables={"chance": chance})


def sparsity(losses):
    """`losses` maps a method and a sparsity to the share of hits that it loses."""
    about = pd.DataFrame([("clean", 0.0), *losses], columns=["method", "sparsity"])
    about["condition"] = ["clean", *(f"{method} {level}" for method, level in losses)]
    rows = scores(dict(zip(about["condition"][1:], losses.values(), strict=True)))
    return lp.Result("sparsity", rows.merge(about))
