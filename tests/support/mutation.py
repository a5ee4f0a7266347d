"""Loading seeded mutants of a file."""

import random

import nnkit as nk

_WORDS = [number.to_bytes(4, "little", signed=True) for number in (0, 1, -1, 2**31 - 1, -(2**31), 2**20)]


def mutant(content, rng):
    """A few bytes changed, or a word set to an extreme."""
    data = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        new = rng.choice(
            [rng.randbytes(1), bytes([rng.randrange(12)]), bytes([rng.choice(content)]), rng.choice(_WORDS)]
        )
        at -= at % len(new)
        data[at : at + len(new)] = new
    return bytes(data)


def load_mutants(content, path, count, seed=0):
    """The outcomes that occurred. Any exception but an NNKitError that names the file gets through."""
    rng, outcomes = random.Random(seed), set()
    for _ in range(count):
        path.write_bytes(mutant(content, rng))
        try:
            str(nk.load(path, lower=rng.random() < 0.8))
            outcomes.add("opened")
        except nk.NNKitError as error:
            assert path.name in str(error)
            outcomes.add("refused")
    return outcomes
