"""A small made-up catalog with titles and photos, which any working model learns in seconds."""

import io
import random
from itertools import product
from typing import Any

from PIL import Image, ImageDraw

SIZE = 32
ROWS_PER_LEAF = 30
DEPARTMENTS = {"Kitchen": (235, 235, 235), "Garden": (40, 40, 40)}
AISLES = {"Red": (220, 40, 40), "Blue": (50, 90, 230)}
SHELVES = ("Plates", "Rods")
BRANDS = ("Acme", "Borel", "Cinder", "Dunmore", "Elko")


def generated_records() -> list[dict[str, Any]]:
    """The background gives level 1, the colour level 2 and the shape level 3. The titles name all three."""
    chance = random.Random(0)
    records: list[dict[str, Any]] = []
    for _, department, aisle, shelf in product(range(ROWS_PER_LEAF), DEPARTMENTS, AISLES, SHELVES):
        background, colour = (
            tuple(value + chance.randint(-20, 20) for value in rgb) for rgb in (DEPARTMENTS[department], AISLES[aisle])
        )
        image = Image.new("RGB", (SIZE, SIZE), background)
        x, y, radius = chance.randint(13, 19), chance.randint(13, 19), chance.randint(9, 12)
        if shelf == "Plates":
            ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), colour)
        else:
            ImageDraw.Draw(image).rectangle((x - 2, y - radius, x + 2, y + radius), colour)
        encoded = io.BytesIO()
        image.save(encoded, "PNG")
        number = len(records) + 1
        records.append(
            {
                "id": f"P{number:03}",
                "title": f"{chance.choice(BRANDS)} {aisle} {department} {shelf[:-1]} {1000 + number}",
                "description": f"Sold in packs of {chance.randint(1, 12)}.",
                "image": encoded.getvalue(),
                "category": f"{department} > {aisle} > {shelf}",
            }
        )
    return records
