import random
import types

import torch

from kernelarc.api.backend.overlaps import Overlaps


def test_what_is_remembered_gives_the_answer_of_comparing_every_element():
    sizes = types.SimpleNamespace(values_in=lambda inputs: ())
    overlaps = Overlaps(types.SimpleNamespace(weights=[0, 1], dense=range(6), has_subclasses=False, sizes=sizes))
    updated = [1, 2]
    lengths = [3, 4, 2, 3, 1, 0]
    memory = torch.empty(32)
    chance = random.Random(0)
    answers = []
    for _ in range(2000):
        starts = [chance.choice([0, 9]), chance.choice([3, 10]), chance.choice([7, 20])]
        starts += [chance.randrange(28) for _ in range(3)]
        spans = [range(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        expected = any(set(spans[one]) & set(spans[other]) for one in updated for other in range(6) if other != one)
        assert overlaps(updated, [memory[span.start : span.stop] for span in spans]) == expected
        answers.append(expected)
    assert 400 < sum(answers) < 1600
