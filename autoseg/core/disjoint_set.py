"""The part of SciPy's DisjointSet that planning needs. Importing that takes as long as an up-to-date `plan`."""

from collections.abc import Iterable


class DisjointSet[Element]:
    def __init__(self, elements: Iterable[Element]) -> None:
        self._subsets = {element: [element] for element in elements}

    def merge(self, first: Element, second: Element) -> None:
        smaller, larger = sorted((self._subsets[first], self._subsets[second]), key=len)
        if smaller is not larger:
            larger.extend(smaller)
            self._subsets.update(dict.fromkeys(smaller, larger))

    def subsets(self) -> list[set[Element]]:
        """Return the subsets in the order of their first elements."""
        return [set(subset) for subset in {id(subset): subset for subset in self._subsets.values()}.values()]
