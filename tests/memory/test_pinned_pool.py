import torch
from hypothesis import given
from hypothesis import strategies as st

from mmoom.memory.pinned_pool import PinnedPool

SLAB = 2048


@given(st.lists(st.tuples(st.integers(1, 3 * SLAB), st.booleans()), max_size=12))
def test_pieces_never_overlap_and_all_memory_comes_back(requests):
    pool, kept = PinnedPool(), {}

    def store(size, value):
        while pool.missing(size):
            pool.add(torch.empty(SLAB, dtype=torch.uint8))
        pieces = pool.take(size)
        for piece in pieces:
            piece.memory.fill_(value)
        return pieces

    for value, (size, drops_oldest) in enumerate(requests):
        kept[value, size] = store(size, value)
        if drops_oldest:
            del kept[min(kept)]
    for value, size in kept:
        assert torch.cat([one.memory for one in kept[value, size]]).tolist() == [value] * size
    kept.clear()
    assert not pool.missing(pool.size) and pool.missing(pool.size + 1)
