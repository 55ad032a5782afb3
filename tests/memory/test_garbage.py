import gc
import weakref

from mmoom.memory.garbage import collect_garbage
from tests.leaks.faults import Cycle


def test_cycles_are_freed_and_named_and_the_collector_is_left_as_it_was():
    gc.collect()
    cycles = [Cycle() for _ in range(3)]
    tensor = weakref.ref(cycles[0].tensor)
    del cycles
    assert collect_garbage().owner == 'Cycle'
    assert tensor() is None
    assert (gc.get_debug(), gc.garbage) == (0, [])


def test_garbage_without_tensors_is_not_named():
    gc.collect()
    loop = []
    loop.append(loop)
    del loop
    assert collect_garbage() == (0, None)
