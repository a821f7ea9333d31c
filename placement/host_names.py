"""Resolves the variants of a host name that Nova, libvirt and the host's kernel report."""

from collections import defaultdict
from collections.abc import Iterable
from unicodedata import normalize


class HostNameResolver:
    """`cmp1`, `CMP1` and `cmp1.example.org` are one host. `cmp1.east` and `cmp1.west` are two."""

    def __init__(self, known: Iterable[str]) -> None:
        self._by_label: dict[str, list[str]] = defaultdict(list)
        for name in known:
            self._by_label[_split_labels(name)[0]].append(name)

    def resolve_name(self, name: str) -> str | None:
        """The known host that `name` refers to, or None if there is no unique match."""
        labels = _split_labels(name)
        candidates = self._by_label.get(labels[0], [])
        if name in candidates:
            return name
        matches = [known for known in candidates if _split_labels(known) == labels] or [
            known for known in candidates if len(labels) == 1 or len(_split_labels(known)) == 1
        ]
        return matches[0] if len(matches) == 1 else None


def _split_labels(name: str) -> list[str]:
    name = normalize("NFC", name.lower()).removesuffix(".")
    is_address = name.replace(".", "").isdigit()
    return [name] if is_address else name.split(".")
