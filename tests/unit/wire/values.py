"""Seeded JSON texts, chunkings and mutations."""

import json
from typing import NamedTuple

CHARACTERS = ['"', "\\", "/", "\n", "\r", "\t", "\0", "\x7f", " ", "a", "é", "\x85", "\u2028", "\ufeff", "😀", "{", ":"]
SURROGATES = ["\ud83d", "\ude00"]
EDGE_NUMBERS = [
    *("0", "0.0", "-0.0", "1.0", "1.10", "0.1", "0.001", "0.0001", "0.00001", "1e5", "1E5", "1e+16", "1e-7", "1e400"),
    *("5e-324", "1e-400", "10000000000000000.0", "1000000000000000.0", "0.1234567890123456789012345678901234567890"),
    *(str(sign * (2**bits + more)) for bits in (53, 63, 64, 80) for more in (-1, 0, 1) for sign in (1, -1)),
    *("9" * 3999, "9" * 4299, "9" * 4301, "-" + "9" * 9000),
]


class Number(NamedTuple):
    text: str


def exactly(data):
    """What the standard parser reads, with each number as its own text and each object's members in order."""

    def refuse(name):
        raise ValueError(name)

    return json.loads(
        data.decode("utf-8-sig"),
        parse_int=Number,
        parse_float=Number,
        parse_constant=refuse,
        object_pairs_hook=lambda members: {"members": list(dict(members).items())},
    )


def number_text(rng):
    if rng.random() < 0.3:
        return rng.choice([text for text in EDGE_NUMBERS if len(text) < 100])
    if rng.random() < 0.3:
        return repr(rng.uniform(-1, 1) * 10 ** rng.randint(-20, 20))
    fraction = rng.choice(["", "." + "".join(rng.choices("0123456789", k=rng.randint(1, 25)))])
    exponent = rng.choice(["", "", rng.choice("eE") + rng.choice(["", "+", "-"]) + str(rng.randint(0, 400))])
    return f"{rng.choice(['', '-'])}{rng.randint(1, 10 ** rng.randint(0, 30))}{fraction}{exponent}"


def string(rng, surrogates=True):
    return "".join(rng.choices(CHARACTERS + (SURROGATES if surrogates else []), k=rng.randint(0, 6)))


def string_text(rng):
    is_escaped = rng.random() < 0.5
    return json.dumps(string(rng, surrogates=is_escaped and rng.random() < 0.2), ensure_ascii=is_escaped)


def json_text(rng, depth=3, kind=None):
    def space():
        return rng.choice(["", "", " ", "\n", "\r\n\t"])

    kind = kind or rng.choice(["number", "string", "word", *(["array", "object"] * (depth > 0))])
    if kind == "array":
        return f"[{','.join(space() + json_text(rng, depth - 1) for _ in range(rng.randint(0, 4)))}{space()}]"
    if kind == "object":
        members = (
            f"{space()}{string_text(rng)}:{space()}{json_text(rng, depth - 1)}" for _ in range(rng.randint(0, 4))
        )
        return f"{{{','.join(members)}{space()}}}"
    if kind == "word":
        return rng.choice(["true", "false", "null"])
    return number_text(rng) if kind == "number" else string_text(rng)


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        piece = rng.choice(
            [b"", b'"', b"\\", b"\\u", b"\n", b",", b"}", b"]", b"0", b".", b"e", b"NaN", rng.randbytes(1)]
        )
        data[at : at + rng.randint(0, 2)] = piece
    return bytes(data)


def chunkings(rng, data):
    """Whole, at every split, a byte at a time, and in a few random ways."""
    yield [data]
    for at in range(len(data) + 1):
        yield [data[:at], data[at:]]
    yield [data[at : at + 1] for at in range(len(data))]
    for _ in range(5):
        cuts = [0, *sorted(rng.choices(range(len(data) + 1), k=5)), len(data)]
        yield [data[cuts[index] : cuts[index + 1]] for index in range(6)]
