"""What shops call their columns."""

import re
from collections.abc import Iterable

# Each list is in order of preference, and is written without spaces or punctuation.
NAMES = {
    "id": "id sku productid itemid productcode articleid variantsku asin ean gtin upc code reference ref",
    "title": "title name productname producttitle productdisplayname displayname itemname designation libelle "
    "nom titre titel titulo nombre bezeichnung product",
    "description": "description productdescription bodyhtml body longdescription shortdescription details",
    "text": "brand vendor manufacturer marque marke",
    "image": "image images imagepath imagefile imgfile imgpath img photo photos picture filename file imagesrc "
    "imagelink imageurl imgurl thumbnail",
    "category": "category categorypath categories productcategory googleproductcategory producttype taxonomy "
    "breadcrumb breadcrumbs categorie kategorie categoria label class prdtypecode type",
    "levels": "mastercategory maincategory division department category subcategory subsubcategory articletype",
    "group": "group itemgroupid groupid handle",
    "split": "split",
}


def plain_name(name: object) -> str:
    """A column's name without the differences that do not count."""
    return " ".join(str(name).replace("_", " ").casefold().split())


def squeezed(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold())


def lookalike(role: str, header: Iterable[str]) -> str | None:
    """The column whose name most suggests this role."""
    present = {squeezed(name): name for name in header}
    return next((present[name] for name in NAMES[role].split() if name in present), None)
