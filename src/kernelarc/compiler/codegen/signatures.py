"""What a gate expects of an input, as source. The weights of equal layers are listed once."""

import itertools
import re
from typing import Any, NamedTuple

from kernelarc.compiler.codegen.inputs import range_source

_IN_A_LAYER = re.compile(r"((?:[A-Za-z_]\w*\.)*)(0|[1-9]\d*)(\.[\w.]+)", re.ASCII)  # as in "layers.3.norm.weight"


class _Layer(NamedTuple):
    prefix: str
    number: int


def described_source(described: Any) -> str:
    """Returns an expression that is equal to what `gate.describe` gave."""
    if not (isinstance(described, tuple) and len(described) > 1 and all(map(_is_entry_of_a_dict, described))):
        return repr(described)
    blocks = [(layer, list(entries)) for layer, entries in itertools.groupby(described, _layer_of)]

    def pattern(place: int) -> Any:
        """The same for consecutive layers with equal weights."""
        layer, entries = blocks[place]
        if layer is None:
            return place
        return layer.prefix, layer.number - place, [(_within_its_layer(key), item) for key, item in entries]

    items = []
    for _, places in itertools.groupby(range(len(blocks)), pattern):
        (layer, entries), *later = (blocks[place] for place in places)
        if layer and later:
            listed = [f"(f'{layer.prefix}{{index}}{_within_its_layer(key)}', {item!r})" for key, item in entries]
            numbers = range_source(layer.number, len(later) + 1)
            items.append(f"*[entry for index in {numbers} for entry in [{', '.join(listed)}]]")
        else:
            items += map(repr, entries)
    return f"({', '.join(items)},)"


def _is_entry_of_a_dict(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and type(item[0]) is str


def _layer_of(entry: tuple[str, Any]) -> _Layer | None:
    found = _IN_A_LAYER.fullmatch(entry[0])
    return _Layer(found[1], int(found[2])) if found else None


def _within_its_layer(key: str) -> str:
    return _IN_A_LAYER.sub(r"\3", key, count=1)
