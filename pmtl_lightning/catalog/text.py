"""Titles and descriptions as plain text."""

import html
import re

import xxhash

from pmtl_lightning.taxonomy import as_typed

_CODE_OPENING = re.compile(r"<(script|style)\b[^<>]*>", re.IGNORECASE)
_TAG = re.compile(r"</?[a-zA-Z][a-zA-Z0-9:-]*(?:[\s/][^<>]*)?>|<!--[^<>]*-->")
_ENTITY = re.compile(r"&(?:#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z][a-zA-Z0-9]{1,30});")
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\ud800-\udfff]")


def has_html(text: str) -> bool:
    return bool(("<" in text and _TAG.search(text)) or ("&" in text and _ENTITY.search(text)))


def _without_code(text: str) -> str:
    """Drop what `<script>` and `<style>` elements hold, in one pass however many are left open."""
    kept, position = [], 0
    while opening := _CODE_OPENING.search(text, position):
        closing = re.compile(f"</{opening[1]}", re.IGNORECASE).search(text, opening.end())
        if not closing:
            break
        kept.append(text[position : opening.start()])
        position = closing.start()
    return "".join(kept) + text[position:]


def clean(text: str) -> str:
    if "<" in text:
        text = _TAG.sub(" ", _without_code(text))
    if "&" in text:
        # Only whole entities: `html.unescape` alone would turn "Pens&notes" into "Pens¬es".
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if not text.isprintable():
        text = _CONTROL.sub("", text)
    return as_typed(text)


def as_sentence(title: str, details: str) -> str:
    """One text for an encoder. Many descriptions open with the title, which is then not said twice."""
    return details if details.startswith(title.rstrip(".…")) and details else f"{title} {details}".strip()


def text_key(title: str, details: str) -> int:
    """A digest of what a text encoder reads, or 0 for nothing."""
    return xxhash.xxh3_64_intdigest(as_sentence(title, details).encode()) if title or details else 0
