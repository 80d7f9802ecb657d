"""Follows texts and random walks through a grammar's masks, with no model."""

import random

import numpy as np

from support.formats import chat_in

# It has a token for each byte, a few longer ones, and <think> and </think>.
CHAT = chat_in("thinking")


def start(grammar):
    return CHAT.builder.grammars.compile(grammar).start([CHAT.end_id])


def takes(grammar, text):
    return CHAT.is_whole_answer(start(grammar), text)


def walk(grammar, seed, liked='"}],'):
    """Returns a random answer, or None if it has not ended within 300 tokens."""
    rng, matcher, ids = random.Random(seed), start(grammar), []
    favourites = set(CHAT.spelt(liked))
    mask = matcher.advance([])
    while len(ids) < 300:
        options = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        wishes = [id for id in options if id in favourites or id == CHAT.end_id]
        id = rng.choice(wishes if wishes and rng.random() < 0.6 else options)
        if id == CHAT.end_id:
            return b"".join(map(CHAT.tokenizer.token_bytes, ids)).decode()
        ids.append(id)
        mask = matcher.advance([id])
    return None
