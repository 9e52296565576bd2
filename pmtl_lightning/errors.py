"""The error that a user can mend, and the wording of messages."""

import difflib
import re
from collections.abc import Iterable


class InputError(Exception):
    """Bad input or config. The command prints the message alone and exits with status 2."""


def unknown_name(what: str, name: str, known: Iterable[str], *, listed: bool = True) -> InputError:
    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    listing = f" The choices are: {', '.join(choices)}." if listed else ""
    return InputError(f"Unknown {what} '{name}'.{hint}{listing}")


def printable(text: str) -> str:
    """Users' text for a terminal or a log, with control characters written out instead of acted on."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda match: ascii(match[0])[1:-1], text)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
