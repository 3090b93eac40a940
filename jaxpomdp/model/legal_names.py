"""Names that a format accepts, and that still tell things apart."""

from collections import Counter
from collections.abc import Callable, Sequence

from jaxpomdp.reading import shortened


def legal_names(
    kind: str, names: Sequence[str], repair: Callable[[str], str], notes: list[str]
) -> list[str]:
    """Each name repaired, and numbered if it is then taken. One that needs no repair stays."""
    stems = list(map(repair, names))
    owners: dict[str, int] = {}
    for index, (name, stem) in enumerate(zip(names, stems, strict=True)):
        if name == stem:
            owners.setdefault(name, index)
    legal, clashes = [], Counter[str]()
    for index, stem in enumerate(stems):
        name = stem
        while owners.setdefault(name, index) != index:
            clashes[stem] += 1
            name = f"{stem}_{clashes[stem] + 1}"
        legal.append(name)
    changes = [(old, new) for old, new in zip(names, legal, strict=True) if old != new]
    for old, new in changes[:1]:
        others = f", and {len(changes) - 1:,} more are renamed" if len(changes) > 1 else ""
        notes.append(f"The {kind} {shortened(old)!a} is written {shortened(new)!a}{others}.")
    return legal
