"""A graph without its sizes and names. It is the key under which an author's kernel is kept, and found again."""

import functools
from typing import NamedTuple, Self

from pydantic import Field, model_validator

from kernelarc.problem.candidate import content_hash
from kernelarc.problem.model import Record

MAX_CALLS = 4000


class Call(NamedTuple):
    text: str  # such as `aten.reshape.default(self=_, shape=?)`
    operands: tuple[int, ...]  # the value for each `_`. The inputs are numbered first, and then the calls
    sizes: tuple[int, ...]  # the parameter for each `?`


class Structure(Record):
    """A kernel for it takes the inputs, and then one parameter for each distinct size, shape or scale."""

    inputs: tuple[str, ...] = Field(min_length=1)  # the dtype and rank of each
    calls: tuple[Call, ...] = Field(min_length=1, max_length=MAX_CALLS)
    results: tuple[int, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _require_a_graph(self) -> Self:
        first = len(self.inputs)
        for number, call in enumerate(self.calls, first):
            if not all(0 <= operand < number for operand in call.operands):
                raise ValueError(f"value {number} reads one that does not come before it")
        if not all(first <= result < first + len(self.calls) for result in self.results):
            raise ValueError("a result is none of its calls")
        parameters = list(dict.fromkeys(size for call in self.calls for size in call.sizes))
        if parameters != list(range(len(parameters))):  # its reference would take them in another order than a kernel
            raise ValueError("its sizes are not numbered in the order in which they appear")
        return self

    @functools.cached_property
    def key(self) -> str:
        return content_hash(self.model_dump_json(), 12)
