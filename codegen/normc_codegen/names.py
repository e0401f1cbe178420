"""Turn any text into an identifier."""

import builtins
import keyword
import re
import unicodedata
from collections.abc import Iterable

_LONGEST = 60
_UNUSABLE = {*keyword.kwlist, *vars(builtins), "_", "l", "I", "O"}
# Interactive shells add these to builtins or lack them; emitted text must not depend on that.
_UNUSABLE -= {"display", "get_ipython", "execfile", "runfile"}
_UNUSABLE |= {"help", "exit", "quit", "copyright", "credits", "license"}


def _identifier(hint: str) -> str:
    letters = unicodedata.normalize("NFKC", hint[:_LONGEST])
    name = "".join(letter if f"_{letter}".isidentifier() else "_" for letter in letters)
    name = re.sub("_+", "_", name).strip("_")
    if not name.isidentifier():
        name = unicodedata.normalize("NFKC", f"v{name}")
    return f"{name}_" if name in _UNUSABLE else name


class Namespace:
    """Turns any text into an identifier that is not yet in use. Users' text passes only here."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = set(reserved)
        self._suffixes: dict[str, int] = {}

    def claim(self, *hints: str) -> str:
        """The first of the hints that is free, or else the last with a number."""
        bases = list(map(_identifier, hints))
        name = base = next((base for base in bases if base not in self.taken), bases[-1])
        while name in self.taken:
            self._suffixes[base] = self._suffixes.get(base, 1) + 1
            name = f"{base.rstrip('_')}_{self._suffixes[base]}"
        self.taken.add(name)
        return name

    def claim_index(self, depth: int) -> str:
        return self.claim("ijkmnpq"[depth % 7])
