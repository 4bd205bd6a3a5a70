"""Plain Python versions of what the manual says about splits and packed rows."""

import zlib


def stable_hash(value):
    word = zlib.crc32(value.encode()) if isinstance(value, str) else int(value or 0)
    word = (word + 0x9E3779B97F4A7C15) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return ((word ^ word >> 31) >> 11) / 2**53


def packed(documents, length, eos):
    """Return whole rows of tokens, and their position ids."""
    documents = [[*each, *[eos] * (eos is not None)] for each in documents if each]
    tokens = [(token, at == 0) for each in documents for at, token in enumerate(each)]
    rows, positions = [], []
    for start in range(0, len(tokens) - length + 1, length):
        rows.append([token for token, _ in tokens[start : start + length]])
        positions.append([0])
        for _, is_first in tokens[start + 1 : start + length]:
            positions[-1].append(0 if is_first else positions[-1][-1] + 1)
    return rows, positions
