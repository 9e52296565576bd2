"""Where a run's rows came from, for the photos that it does not keep."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pmtl_lightning.config import Addition, Data


class Origin(NamedTuple):
    """A table whose rows are numbered from `first`. After an `update`, a catalog has several."""

    data: Data
    first: int = 0

    def to_json(self) -> dict[str, Any]:
        return {"data": self.data.model_dump(mode="json"), "first": self.first}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls((Addition if stored["first"] else Data)(**stored["data"]), stored["first"])
