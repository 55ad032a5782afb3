import math

import pytest

from mmoom.distributed.group import partners


@pytest.mark.parametrize('size', [2, 3, 5, 8, 63, 64, 65, 1024])
def test_every_rank_hears_of_every_other_in_logarithmically_many_rounds(size):
    schedules = [partners(rank, size) for rank in range(size)]
    known = [1 << rank for rank in range(size)]
    for step in zip(*schedules):
        assert all(step[to][1] == rank for rank, (to, _) in enumerate(step))
        known = [own | known[source] for own, (_, source) in zip(known, step)]
    assert set(known) == {2**size - 1}
    assert len(schedules[0]) == math.ceil(math.log2(size))
