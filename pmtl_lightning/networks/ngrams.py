"""Hashed TF-IDF over words, word pairs and character n-grams."""

import re
import sys
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np
from numba import njit
from scipy.sparse import csr_array

MAX_CHARACTERS = 400
DETAILS_WEIGHT = 0.5
LOG_OF_ONCE, LOG_OF_A_DETAIL = np.log1p(
    np.array([1, DETAILS_WEIGHT], np.float32)
)  # the usual counts; a logarithm is slow
SHORTEST, LONGEST = 3, 5
# From here on come scripts in which a character is a word or a syllable, so even one says something.
FIRST_IDEOGRAPH = 0x2E80
SPACE = 32
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
ACCENTS = re.compile("[\u0300-\u036f]")


@cache
def _is_letter() -> np.ndarray:
    """For each code point of the first four planes. Marks count, since Indic scripts write vowels with them."""
    return np.array([unicodedata.category(chr(code))[0] in "LNM" for code in range(min(sys.maxunicode, 0x40000))])


def _folded(text: str) -> str:
    text = text[:MAX_CHARACTERS].casefold()
    if not text.isascii():
        text = unicodedata.normalize("NFC", ACCENTS.sub("", unicodedata.normalize("NFKD", text)))[:MAX_CHARACTERS]
    return f" {text} "


def count_ngrams(texts: Sequence[tuple[str, str]], bits: int) -> csr_array:
    """Counts for each title and its details. Words go to the lower half of the buckets, and characters to the upper."""
    fields = [_folded(field) for pair in texts for field in pair]
    codes = np.frombuffer("".join(fields).encode("utf-32-le", "replace"), np.uint32)
    codes = np.where(_is_letter().take(codes, mode="clip"), codes, np.uint32(SPACE))
    starts = np.cumsum([0, *map(len, fields)])
    return csr_array(_count(codes, starts, bits), shape=(len(texts), 1 << bits))


@njit(nogil=True, cache=True)
def _mix(state: np.uint64, value: np.uint64) -> np.uint64:
    return ((state ^ (state >> np.uint64(29))) + value) * MULTIPLIER


@njit(nogil=True, cache=True)
def _buckets(codes: np.ndarray, bits: int, found: np.ndarray) -> int:
    """Write the buckets of one field, which starts and ends with a space, and return how many there are."""
    count, shift, half = 0, np.uint64(65 - bits), 1 << (bits - 1)
    word = previous = start = np.uint64(1)
    for position in range(len(codes)):
        if codes[position] != SPACE:
            word = _mix(word, np.uint64(codes[position]))
        elif word != start:
            found[count] = word >> shift
            found[count + 1] = _mix(previous, word) >> shift  # the first word, often the noun, pairs with the start
            count += 2
            previous, word = word, start
        gram = start
        shortest = 1 if codes[position] >= FIRST_IDEOGRAPH else SHORTEST
        for length in range(1, min(LONGEST, len(codes) - position) + 1):
            code = codes[position + length - 1]
            gram = _mix(gram, np.uint64(code))
            if length >= shortest:
                found[count] = half + np.int64(gram >> shift)
                count += 1
            if code == SPACE and length > 1:
                break
    return count


@njit(nogil=True, cache=True)
def _count(codes: np.ndarray, starts: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    most = LONGEST + 1  # buckets for each character
    rows = (len(starts) - 1) // 2
    values, columns = np.empty(most * len(codes), np.float32), np.empty(most * len(codes), np.int32)
    ends, found = np.zeros(rows + 1, np.int32), np.empty(most * (MAX_CHARACTERS + 2), np.int32)
    place = np.zeros(1 << bits, np.int32)  # where each bucket was last written, plus one
    used = 0
    for field in range(2 * rows):
        row, weight = field // 2, DETAILS_WEIGHT if field % 2 else 1.0
        for bucket in found[: _buckets(codes[starts[field] : starts[field + 1]], bits, found)]:
            if place[bucket] > ends[row]:
                values[place[bucket] - 1] += weight
            else:
                values[used], columns[used] = weight, bucket
                used += 1
                place[bucket] = used
        ends[row + 1] = used
    return values[:used].copy(), columns[:used].copy(), ends


def weigh(counts: csr_array, idf: np.ndarray) -> csr_array:
    """Turn counts into TF-IDF in place. Words and characters each get half of a row's unit length."""
    _weigh(counts.data, counts.indices, counts.indptr, idf)
    return counts


@njit(nogil=True, cache=True)
def _weigh(values: np.ndarray, columns: np.ndarray, ends: np.ndarray, idf: np.ndarray) -> None:
    half = len(idf) // 2
    for row in range(len(ends) - 1):
        words = characters = 1e-12
        for entry in range(ends[row], ends[row + 1]):
            count = values[entry]
            damped = LOG_OF_ONCE if count == 1 else LOG_OF_A_DETAIL if count == DETAILS_WEIGHT else np.log1p(count)
            values[entry] = damped * idf[columns[entry]]
            if columns[entry] < half:
                words += values[entry] ** 2
            else:
                characters += values[entry] ** 2
        words, characters = 1 / np.sqrt(2 * words), 1 / np.sqrt(2 * characters)
        for entry in range(ends[row], ends[row + 1]):
            values[entry] *= words if columns[entry] < half else characters
