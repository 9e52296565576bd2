"""Hashed TF-IDF over words, word pairs and character n-grams."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np
from numba import njit
from scipy.sparse import csr_array

MAX_CHARACTERS = 400
DETAILS_WEIGHT = 0.5
# Of the usual counts, since a logarithm is slow.
LOG_OF_ONCE, LOG_OF_A_DETAIL = np.log1p(np.array([1, DETAILS_WEIGHT], np.float32))
SHORTEST, LONGEST = 3, 5
# From here on come scripts in which a character is a word or a syllable, so even one says something.
FIRST_IDEOGRAPH = 0x2E80
SPACE = 32
SLOTS = 1 << 13  # over the most buckets that a row can have
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
ACCENTS = re.compile("[\u0300-\u036f]")


def _fold(text: str) -> str:
    """Without case and accents."""
    return unicodedata.normalize("NFC", ACCENTS.sub("", unicodedata.normalize("NFKD", text.casefold())))


# Latin letters that fold to one letter, whatever stands beside them, and punctuation. A table folds those far quicker.
SIMPLE = {code: ord(own) for code in range(0x250) if len(own := _fold(chr(code))) == 1}
SIMPLE |= dict.fromkeys([*range(0x2000, 0x2070), ord("€")], SPACE)
NOT_SIMPLE = re.compile(f"[^{re.escape(''.join(map(chr, SIMPLE)))}]")


@cache
def _letters() -> np.ndarray:
    """What each code point of the first four planes counts as. Marks stay: Indic scripts write vowels with them."""
    table = np.array([code if unicodedata.category(chr(code))[0] in "LNM" else SPACE for code in range(0x40000)])
    table[list(SIMPLE)] = table[list(SIMPLE.values())]
    return table.astype(np.uint32)


def _field(text: str) -> str:
    text = text[:MAX_CHARACTERS]
    if not text.isascii() and NOT_SIMPLE.search(text):
        text = _fold(text)[:MAX_CHARACTERS]  # folding can lengthen a text, and `_count` checks no bounds
    return f" {text} "


def count_ngrams(texts: Sequence[tuple[str, str]], bits: int) -> csr_array:
    """Counts for each title and its details. Words go to the lower half of the buckets, and characters to the upper."""
    fields = [_field(field) for pair in texts for field in pair]
    codes = np.frombuffer("".join(fields).encode("utf-32-le", "replace"), np.uint32)
    codes = _letters().take(codes, mode="clip")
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
    # A hash table of where the row's buckets were written, plus one. One slot for each bucket would not stay in cache.
    place = np.zeros(SLOTS, np.int32)
    used = 0
    for field in range(2 * rows):
        row, weight = field // 2, DETAILS_WEIGHT if field % 2 else 1.0
        for bucket in found[: _buckets(codes[starts[field] : starts[field + 1]], bits, found)]:
            slot = bucket & (SLOTS - 1)
            while place[slot] > ends[row] and columns[place[slot] - 1] != bucket:
                slot = (slot + 1) & (SLOTS - 1)
            if place[slot] > ends[row]:
                values[place[slot] - 1] += weight
            else:
                values[used], columns[used] = weight, bucket
                used += 1
                place[slot] = used
        ends[row + 1] = used
    return values[:used].copy(), columns[:used].copy(), ends


def weigh(counts: csr_array, idf: np.ndarray) -> csr_array:
    """Turn counts into TF-IDF in place. Words and characters each get half of a row's unit length."""
    _weigh(counts.data, counts.indices, counts.indptr, idf)
    return counts


@njit(nogil=True, cache=True)
def known_shares(values: np.ndarray, columns: np.ndarray, ends: np.ndarray, known: np.ndarray) -> np.ndarray:
    """How much of each row's counts falls into buckets for which `known` is positive."""
    shares = np.empty(len(ends) - 1, np.float32)
    for row in range(len(shares)):
        met = total = 0.0
        for entry in range(np.uint64(ends[row]), np.uint64(ends[row + 1])):
            met += values[entry] * (known[np.uint32(columns[entry])] > 0)
            total += values[entry]
        shares[row] = met / max(total, 1e-9)
    return shares


@njit(nogil=True, cache=True)
def _weigh(values: np.ndarray, columns: np.ndarray, ends: np.ndarray, idf: np.ndarray) -> None:
    half, own = len(idf) // 2, np.empty(SLOTS, np.float32)
    for row in range(len(ends) - 1):
        for entry in range(ends[row], ends[row + 1]):  # in a loop of their own, the cache misses overlap
            own[entry - ends[row]] = idf[np.uint32(columns[entry])]
        words = characters = 1e-12
        for entry in range(ends[row], ends[row + 1]):
            count = values[entry]
            damped = LOG_OF_ONCE if count == 1 else LOG_OF_A_DETAIL if count == DETAILS_WEIGHT else np.log1p(count)
            values[entry] = damped * own[entry - ends[row]]
            if columns[entry] < half:
                words += values[entry] ** 2
            else:
                characters += values[entry] ** 2
        words, characters = 1 / np.sqrt(2 * words), 1 / np.sqrt(2 * characters)
        for entry in range(ends[row], ends[row + 1]):
            values[entry] *= words if columns[entry] < half else characters
