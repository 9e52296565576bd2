"""Episodes of a prototypical network, as a function of (seed, step) like any other batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pmtl_lightning.config import Level
from pmtl_lightning.training.batches import ORDER, Part, Schedule, share_of

EPISODES_IN_AN_EPOCH = 10


@dataclass(frozen=True)
class Episodes(Schedule):
    """`families` holds, for each parent, the rows of each of its children."""

    families: Sequence[Sequence[np.ndarray]]
    settings: Level

    @classmethod
    def over(cls, settings: Level, seed: int, classes: np.ndarray, parents: Sequence[int]) -> Self:
        """`classes` gives each row its class, or -1."""
        order = np.argsort(classes, kind="stable")
        found, starts = np.unique(classes[order], return_index=True)
        families: dict[int, list[np.ndarray]] = {}
        for own, rows in zip(found, np.split(order, starts[1:]), strict=True):
            if own >= 0:
                families.setdefault(parents[own], []).append(rows)
        size = min(settings.ways, len(found)) * (settings.support + settings.query)
        steps = settings.steps or settings.epochs * EPISODES_IN_AN_EPOCH
        return cls(seed, len(classes), size, steps, list(families.values()), settings)

    def epochs_done(self, steps: int) -> int:
        return steps // EPISODES_IN_AN_EPOCH

    def episode(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Its support rows and its query rows. Siblings are drawn together, since a mask leaves no other rivals."""
        chance, settings = np.random.default_rng([self.seed, ORDER, step]), self.settings
        sizes = np.array([len(family) for family in self.families])
        classes: list[np.ndarray] = []
        for family in chance.choice(len(sizes), min(len(sizes), settings.ways), replace=False, p=sizes / sizes.sum()):
            drawn = chance.permutation(sizes[family])[: settings.ways - len(classes)]
            classes += [self.families[family][child] for child in drawn]
        wanted, support, query = settings.support + settings.query, [], []
        for rows in classes:
            drawn = chance.choice(rows, min(len(rows), wanted), replace=False)
            # A class with too few rows divides them in the same proportion, and its first is always a support.
            supports = max(1, len(drawn) * settings.support // wanted)
            support.append(drawn[:supports])
            query.append(drawn[supports:])
        return np.concatenate(support), np.concatenate(query)

    def part(self, step: int, rank: int, ranks: int) -> Part:
        """Every rank needs all the prototypes, so only the queries are shared out."""
        support, query = self.episode(step)
        own = np.concatenate(
            [np.arange(len(support)), len(support) + np.arange(len(query))[share_of(len(query), rank, ranks)]]
        )
        rows = np.concatenate([support, query])
        weight = (len(own) - len(support)) * ranks / max(1, len(query))
        return Part(rows[own], self.draws_at(step, len(rows))[own], weight, len(support))
