"""A tiny model, trained here, in which the pathways are known.

A question is a key and a cue, and the cue alone decides the one-token answer. After the cue "?" the
answer is right if the key is even: the label depends on the question. After "+" or "-" it is right
or wrong whatever the key: the label depends on the answer alone. The model learns to name the label
after its answer, so that a probe can read it there.
"""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import lens_probes as lp
from tests import tiny

KEYS, FILLERS = "0123456789", "jvxzJVZW"
ANSWERS = {"?": "X", "+": "G", "-": "B"}


def is_right(example, text):
    key, cue = example.text[2], example.text[-1]
    return int(key) % 2 == 0 if cue == "?" else cue == "+"


def questions(count, cues, seed=0):
    rng = np.random.default_rng(seed)
    texts = [
        "".join(rng.choice(list(own)) for own in (FILLERS, FILLERS, KEYS, FILLERS, cues))
        for _ in range(count)
    ]
    return lp.Task("planted", (lp.Example(text, spans={"key": (2, 3)}) for text in texts))


def train(folder):
    tiny.build("gpt2", folder, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(tiny.plain(folder).config)
    texts = [
        e.text + ANSWERS[e.text[-1]] + "NY"[is_right(e, "")]
        for e in questions(4000, "??+-", seed=1)
    ]
    ids = torch.tensor([tiny_ids(text) for text in texts])
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in ids.repeat(3, 1).split(64):
        logits = model(batch).logits[:, -3:-1]
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch[:, -2:]).backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return lp.load_model(folder)


_TOKENIZER = tiny.tokenizer()


def tiny_ids(text):
    return _TOKENIZER.convert_tokens_to_ids(list(text))


def study(model, task, **options):
    options = {
        "template": "{prompt}",
        "abstain_template": "{prompt}",
        "max_new_tokens": 1,
        "correct": is_right,
    } | options
    return lp.pathways(model, task, **options)
