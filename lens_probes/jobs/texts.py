"""C4 is streamed, so no download cache holds it. A call's own cache does, for resuming offline."""

from __future__ import annotations

import json
from typing import Any, Literal

import numpy as np

from lens_probes.data.named.hub import local_file
from lens_probes.data.text import C4_DOCUMENTS, C4_SHARDS, as_texts, split_for
from lens_probes.engine.runner import Runner
from lens_probes.jobs.digests import digest
from lens_probes.jobs.store import Store


def texts_for(
    runner: Runner, source: Any, purpose: Literal["calibration", "perplexity"]
) -> list[str]:
    """Like `as_texts`."""
    is_c4 = isinstance(source, str) and source == "c4"
    if not is_c4 or runner.cache is None or local_file("c4", split := split_for("c4", purpose)):
        return as_texts(source, purpose)
    store, key = Store(runner.cache), digest([C4_SHARDS[split], C4_DOCUMENTS[split]])
    if (saved := store.get(key)) is not None:
        return list(json.loads(saved["texts"].tobytes()))
    texts = as_texts(source, purpose)
    store.put(key, {"texts": np.frombuffer(json.dumps(texts).encode(), np.uint8)})
    return texts
