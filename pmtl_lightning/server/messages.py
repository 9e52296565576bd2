"""What clients send and get. A photo is always bytes: no field names a path or a URL."""

import binascii
from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, BeforeValidator, Field, WithJsonSchema

from pmtl_lightning.config import Ask, Settings

MOST_ITEMS = 256
MOST_CHARACTERS = 100_000
MOST_HITS = 100


def _decoded(text: Any) -> bytes:
    try:
        return binascii.a2b_base64(text.replace("\n", "").replace("\r", ""), strict_mode=True)
    except ValueError, AttributeError:
        raise ValueError("a photo is its file's bytes in base64. Paths and URLs are never read") from None


def _no_fraction(value: Any) -> Any:
    if isinstance(value, float):
        raise ValueError("send this as a string, since 1.10 would come back as 1.1")
    return value


Name = Annotated[str, Field(max_length=1000), BeforeValidator(_no_fraction)]
Text = Annotated[str, Field(max_length=MOST_CHARACTERS)]
Base64 = Annotated[bytes, BeforeValidator(_decoded), WithJsonSchema({"type": "string", "format": "byte"})]


class Words(Settings):
    id: Name | None = Field(None, description="Comes back unchanged.")
    title: Text | None = None
    description: Text | None = None
    parent: Name | None = Field(None, description="A path, or a taxonomy's id, that the product is known to be below.")


class Item(Words):
    image: Base64 | None = None
    text: Annotated[dict[Name, Text | None], Field(max_length=100)] = Field(
        default_factory=dict, description="The model's other text columns, such as a brand, by name."
    )


class PredictOne(Ask, Item):
    pass


class PredictUpload(Ask, Words):
    image: list[UploadFile] = Field([], description="Of several, the first readable one is used.")


class PredictBatch(Ask):
    items: Annotated[list[Item], Field(max_length=MOST_ITEMS)]


class Choice(BaseModel):
    category: str
    confidence: float
    category_id: str | None = None


class Prediction(BaseModel):
    id: str
    category: str = Field(description="Empty if the item could not be scored.")
    confidence: float | None
    note: str
    category_id: str | None = None
    safe_category: str | None = Field(None, description="With `min_precision`. Empty where no node is safe.")
    safe_category_id: str | None = None
    shortfall: str | None = Field(None, description="Why no item of this kind can get a safe category.")
    top: list[Choice] | None = Field(None, description="With `top_k` over 1.")


class Predictions(BaseModel):
    answers: list[Prediction]


class Scope(Settings):
    k: Annotated[int, Field(ge=1, le=MOST_HITS)] = 10
    under: Name | None = Field(None, description="Search only below this path.")


class Query(Settings):
    """Exactly one of these."""

    text: Text | None = None
    image: Base64 | None = None
    id: Name | None = Field(None, description="A product of the index.")


class SearchOne(Scope, Query):
    pass


class SearchUpload(Scope):
    image: UploadFile


class SearchBatch(Scope):
    queries: Annotated[list[Query], Field(max_length=MOST_ITEMS)]


class Hit(BaseModel):
    id: str
    score: float
    category: str
    title: str


class Found(BaseModel):
    query: str
    hits: list[Hit]
    note: str | None = Field(None, description="Why there are no hits.")


class AllFound(BaseModel):
    answers: list[Found]


class Health(BaseModel):
    status: Literal["ok"]
    model: str
    reads: list[str]
    leaves: int
    products_indexed: int | None
    rows_waiting: int


class Problem(BaseModel):
    detail: str
