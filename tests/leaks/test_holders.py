"""Measuring objects and comparing two measurements, as they only make sense together."""

import functools
import gc
import sys
import types
import weakref
from collections import defaultdict, deque

import numpy as np
import pytest
import torch

from mmoom.leaks.holders import growing_holders
from mmoom.leaks.object_sizes import measure_object_sizes
from tests.leaks.faults import MIB, block


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.fixture(autouse=True)
def without_libraries_globals(monkeypatch):
    """Walking those takes a second or two. The hook's own tests do."""
    monkeypatch.setattr('mmoom.leaks.object_sizes._LIBRARY_GLOBALS', frozenset())


def holders_of(root, grow, memory='host', rise=MIB):
    for i in range(4):
        grow(i)
    before = measure_object_sizes(dict(root=root))
    for i in range(4, 8):
        grow(i)
    holders = growing_holders(before, measure_object_sizes(dict(root=root)), memory, rise)
    return [holder for holder in holders if holder.grown > rise / 100 or holder.keeps_graphs]


@pytest.mark.parametrize(
    'make',
    [
        lambda: block(0.25),
        lambda: block(0.25)[:1],
        lambda: np.ones(MIB // 4, np.uint8)[:1],
        lambda: block(0.25).numpy(),
        lambda: bytes(MIB // 4),
        lambda: dict(sample=Box(mask=block(0.25))),
    ],
    ids=['tensor', 'view', 'array view', 'array of a tensor', 'bytes', 'nested'],
)
def test_a_list_is_named_by_its_path_with_all_that_it_keeps_alive(make):
    model = torch.nn.ModuleDict(dict(neck=torch.nn.Sequential(torch.nn.ReLU())))
    model.neck[0].seen = seen = []
    [holder] = holders_of(model, lambda _: seen.append(make()))
    assert (holder.path, holder.kind, holder.bounded) == ('root.neck[0].seen', 'list', False)
    assert holder.grown == pytest.approx(MIB, rel=0.02)


def test_views_of_one_tensor_count_once():
    base, views = block(4), []
    assert holders_of(views, lambda i: views.append(base[i:])) == []


def test_a_tensor_that_is_concatenated_onto_is_named():
    box = Box(bank=block(0))
    [holder] = holders_of(box, lambda _: setattr(box, 'bank', torch.cat([box.bank, block(0.25)])))
    assert holder.path == 'root.bank'


def test_the_last_batch_is_not_blamed_for_growth_elsewhere():
    box = Box()
    assert holders_of(box, lambda i: setattr(box, 'last', block(i + 1)), rise=20 * MIB) == []


@pytest.mark.parametrize('terms', [1, 14_000], ids=['short', 'too long to count'])
def test_a_running_sum_is_named_for_its_graph_and_can_still_be_freed(terms):
    box, weight = Box(total=0), torch.ones((), requires_grad=True)

    def add(_):
        for _ in range(terms):
            box.total = box.total + weight
        box.last_loss = weight * 2

    [holder] = holders_of(box, add)
    assert (holder.path, holder.keeps_graphs) == ('root.total', True)
    box.total = 0  # A walk that went too deep makes this crash on torch 2.13.


def test_a_huge_container_is_estimated_from_a_sample():
    box = Box(rows={})

    def fill(i):
        box.rows.update({(i, k): np.ones(1000, np.uint8) for k in range(5000)})

    [holder] = holders_of(box, fill, rise=20 * MIB)
    assert holder.path == 'root.rows'
    assert holder.grown == pytest.approx(20_000 * 1300, rel=0.2)


def test_a_global_and_a_class_attribute_are_found(monkeypatch):
    module = types.ModuleType('my_project')
    module.__file__, module.SEEN, module.Head = '/my_project.py', [], type('Head', (), dict(all=[]))
    monkeypatch.setitem(sys.modules, 'my_project', module)
    holders = holders_of(
        None, lambda _: [to.append(block()) for to in (module.SEEN, module.Head.all)]
    )
    assert {holder.path for holder in holders} == {'my_project.SEEN', 'my_project.Head.all'}


def test_a_list_in_a_forward_hooks_closure_is_found():
    def attach(module):
        outputs = []
        module.register_forward_hook(lambda _, __, output: outputs.append(output))

    module = torch.nn.Identity()
    attach(module)
    [holder] = holders_of(module, lambda _: module(block()))
    assert holder.path.endswith('.<closure>.outputs')


@pytest.mark.parametrize(
    ('attributes', 'bounded'),
    [
        (dict(results_cache=deque(maxlen=50)), True),
        (dict(results_cache=deque()), False),
        (dict(results_cache=[], max_cached_images=40), True),
        (dict(results_cache=[], max_cached_images=5), False),
        (dict(results_cache=[], max_per_img=100), False),
    ],
)
def test_a_bound_counts_if_it_is_the_containers_own_and_is_kept(attributes, bounded):
    box = Box(**attributes)
    [holder] = holders_of(box, lambda _: box.results_cache.append(block()))
    assert holder.bounded == bounded


def test_a_bound_on_a_list_does_not_excuse_a_leak_inside_one_of_its_items():
    dataset = Box(transforms=[Box(cache=[])], max_len=512)
    [holder] = holders_of(dataset, lambda _: dataset.transforms[0].cache.append(block()))
    assert (holder.path, holder.bounded) == ('root.transforms[0].cache', False)


@pytest.mark.parametrize('maxsize', [None, 100])
def test_an_lru_cache_is_found_and_its_bound_is_seen(maxsize):
    box = Box(load=functools.lru_cache(maxsize)(lambda _: block()))
    [holder] = holders_of(box, box.load)
    assert (holder.path, holder.bounded) == ('root.load', maxsize is not None)


def test_host_tensors_are_not_blamed_for_growth_on_the_device():
    seen = []
    assert holders_of(seen, lambda _: seen.append(block()), memory='device') == []


def test_a_measurement_keeps_nothing_alive():
    box = Box(seen=[block(), torch.ones(1, requires_grad=True) * 2])
    references = [weakref.ref(value) for value in (box, *box.seen)]
    gc.disable()
    try:
        sizes = measure_object_sizes(dict(root=box))
        del box
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
    assert 'root.seen' in sizes.entries


def test_a_measurement_runs_none_of_the_users_code():
    calls = []

    def spy(*args):
        calls.append(args)
        raise RuntimeError

    names = ('__getattribute__', '__len__', '__iter__', '__sizeof__', '__repr__', 'items')
    spies = {**dict.fromkeys(names, spy), '__class__': property(spy)}
    watched = [type('Watched', (base,), spies)() for base in (object, list, dict)]
    list.append(watched[1], block())
    lazy = defaultdict(spy)
    sizes = measure_object_sizes(dict(root=Box(watched=watched, lazy=lazy)))
    assert len(calls) == 0
    assert sizes.entries['root.watched[1]'].host >= MIB / 2


def test_odd_tensors_do_not_end_a_measurement():
    odd = [torch.eye(2).to_sparse(), torch.empty(10**9, device='meta'), torch.nn.LazyLinear(2)]
    entry = measure_object_sizes(dict(root=[*odd, block()])).entries['root']
    assert (entry.host, entry.device) == (pytest.approx(MIB / 2, rel=0.05), 0)


def test_nothing_is_walked_once_the_time_is_up():
    assert measure_object_sizes(dict(root=[block()]), seconds=-1).entries == {}
