"""Helpers for tests that feed random or damaged input to a parser.

WENGERT_FUZZ is the number of examples for each property, and WENGERT_SEED selects other examples.
"""

import linecache
import os
import random
import traceback
from pathlib import Path

import wengert as wg

EXAMPLE_COUNT = int(os.environ.get("WENGERT_FUZZ", 120))
SEED = os.environ.get("WENGERT_SEED", "0")
# Fragments of messages from the standard library, which should not reach the user.
FOREIGN_WORDS = ("Error(", "codec", "field larger", "expected after", "Expecting", "' object", "sys.set_int")


def seeded_generators(divisor=1):
    """Yield a random generator for each example, so that an example does not depend on the ones before it."""
    return (random.Random(f"{SEED} {n}") for n in range(EXAMPLE_COUNT // divisor))


def result_or_error(f, *args, errors=ValueError, naming="sample", **options):
    """Return `f(*args, **options)`, or the error if wengert raised it on purpose with a helpful message.

    A helpful message is short, contains the text `naming`, and does not quote another library. Other errors propagate.
    """
    try:
        return f(*args, **options)
    except errors as error:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        file = frame.f_code.co_filename
        is_ours = Path(wg.__file__).parent in Path(file).parents and "raise" in linecache.getline(file, line)
        message = str(error)
        if not is_ours or naming not in message or len(message) > 1000 or any(x in message for x in FOREIGN_WORDS):
            raise
        return error


def is_error(result):
    return isinstance(result, Exception)


def mutate_bytes(rng, content, pieces):
    """Return `content` with a few random insertions, deletions and replacements, some of them taken from `pieces`."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randint(0, len(content)), rng.randint(0, len(content))
        new = rng.choice([b"", rng.randbytes(1), rng.choice(pieces), rng.choice(pieces), content[other : other + 20]])
        content[at : at + rng.choice([0, 0, 1, 1, 4, 30])] = new
    return bytes(content[: rng.randint(0, len(content))] if rng.random() < 0.1 else content)
