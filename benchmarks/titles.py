"""Made-up titles under a real taxonomy, with a long tail, for tables of any size."""

import random
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from pmtl_lightning.catalog.output import write_table
from pmtl_lightning.catalog.taxonomy_files import read_taxonomy
from pmtl_lightning.taxonomy import show

SYLLABLES = [consonant + vowel for consonant in "bcdfghjklmnprstvwz" for vowel in ("a", "e", "i", "o", "u", "ar", "en")]
WORDS_OF_A_NODE, BRANDS_OF_A_DEPARTMENT, COMMON_WORDS = 8, 800, 3000


def write_titles(path: Path, taxonomy: Path, rows: int, seed: int) -> Path:
    """A title has a brand, a size, common words, and words that lean towards its leaf or that leaf's ancestors."""
    tree, lexicon = read_taxonomy(taxonomy), random.Random(0)

    def words(count: int) -> list[str]:
        return ["".join(lexicon.choices(SYLLABLES, k=lexicon.randint(2, 4))) for _ in range(count)]

    own = {node: re.findall(r"\w+", node[-1]) + words(WORDS_OF_A_NODE) for node in tree.nodes}
    brands, common = {node: words(BRANDS_OF_A_DEPARTMENT) for node in tree.nodes if len(node) == 1}, words(COMMON_WORDS)
    leaves = lexicon.sample(tree.leaves, len(tree.leaves))
    weights = list(accumulate(1 / (rank + 50) for rank in range(len(leaves))))

    def lines(chance: random.Random) -> Iterator[list[str]]:
        for number, leaf in enumerate(chance.choices(leaves, cum_weights=weights, k=rows)):
            nodes = chance.choices([leaf, leaf[:-1] or leaf, leaf[:2], chance.choice(leaves)], [5, 3, 1, 1], k=3)
            title = [chance.choice(own[node]) for node in nodes] + chance.choices(common, k=2)
            chance.shuffle(title)
            text = f"{chance.choice(brands[leaf[:1]]).title()} {' '.join(title)} {chance.randint(1, 999)}g"
            yield [str(number), text, "", "", show(leaf)]

    columns = dict.fromkeys(["id", "title", "description", "image", "category"], str)
    write_table(path, columns, lines(random.Random(seed)))
    return path
