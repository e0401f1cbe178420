"""Turn any text into an identifier."""

import builtins
import keyword
import re
import unicodedata
from collections.abc import Iterable

_UNUSABLE = {*keyword.kwlist, *vars(builtins), "_", "l", "I", "O"}
# Interactive shells add these to builtins or lack them; emitted text must not depend on that.
_UNUSABLE -= {"display", "get_ipython", "execfile", "runfile"}
_UNUSABLE |= {"help", "exit", "quit", "copyright", "credits", "license"}


class Namespace:
    """Turns any text into an identifier that is not yet in use. Users' text passes only here."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = set(reserved)
        self._suffixes: dict[str, int] = {}

    def claim(self, hint: str) -> str:
        letters = unicodedata.normalize("NFKC", hint[:60])
        base = "".join(letter if f"_{letter}".isidentifier() else "_" for letter in letters)
        base = re.sub("_+", "_", base).strip("_")
        if not base.isidentifier():
            base = unicodedata.normalize("NFKC", f"v{base}")
        name = base = f"{base}_" if base in _UNUSABLE else base
        while name in self.taken:
            self._suffixes[base] = self._suffixes.get(base, 1) + 1
            name = f"{base.rstrip('_')}_{self._suffixes[base]}"
        self.taken.add(name)
        return name

    def claim_index(self, depth: int) -> str:
        return self.claim("ijkmnpq"[depth % 7])
