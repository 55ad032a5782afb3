"""Measure the memory reachable from each attribute path. The result keeps no object alive."""

from __future__ import annotations

import sys
import sysconfig
import time
import types
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any, Iterable, Mapping, NamedTuple

import torch

from mmoom.leaks import references
from mmoom.leaks.references import SAMPLE, attributes, is_scalar
from mmoom.rollback.objects import is_a

SECONDS = 2.0
_MAX_OBJECTS = 200_000
_MAX_GRAPH_NODES = 50_000
# Once Python has accessed graph nodes, torch 2.13 frees them recursively, and a chain of 45,000
# overflows the stack. In the graph of a single step, the shortest paths are never this long.
_MAX_GRAPH_DEPTH = 1000
_SMALLEST_BYTES = 16 * 2**10
# Installed libraries have millions of objects, so only globals of these types are searched.
_LIBRARY_GLOBALS = frozenset(map(id, (list, dict, set, deque, defaultdict, torch.Tensor)))
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ('stdlib', 'purelib', 'platlib')})


class Entry(NamedTuple):
    parent: str | None
    kind: str
    length: int
    host: float  # `host` and `device` are bytes, and include everything below this path
    device: float
    graph: float  # autograd nodes
    endless_graph: bool  # its own graph was too big to count
    bounded: bool
    complete: bool  # False if the time or object limit was reached below this path


class ObjectSizes:
    def __init__(self, entries: dict[str, Entry]) -> None:
        self.entries = entries


def measure_object_sizes(
    roots: Mapping[str, Any], bounded_types: tuple[type, ...] = (), seconds: float = SECONDS
) -> ObjectSizes:
    """Search `roots`, then the globals of modules, for at most `seconds`."""
    walk = _Walk(bounded_types, time.thread_time() + seconds)
    modules = {name: attributes(module) for name, module in sys.modules.copy().items()}
    walk.visit(roots.items())
    walk.visit(_module_globals(modules, installed=False))
    walk.skipped_types = (ObjectSizes, type, types.FunctionType)
    walk.visit(_module_globals(modules, installed=True))
    return walk.sizes()


def _module_globals(modules: Mapping[str, Any], installed: bool) -> Iterable[tuple[str, Any]]:
    for name, found in modules.items():
        if _is_installed(found) == installed:
            for key, value in found.items():
                is_searched = not installed or id(type(value)) in _LIBRARY_GLOBALS
                if is_searched and not str(key).startswith('__'):
                    yield f'{name}.{key}', value


def _is_installed(module_globals: dict[str, Any]) -> bool:
    file = module_globals.get('__file__')
    if type(file) is not str:
        return module_globals.get('__name__') != '__main__'
    return file.startswith(_LIBRARY_FOLDERS) or '-packages' in file


class _Node:
    __slots__ = (
        *('value', 'parent', 'step', 'weight', 'sampled', 'path', 'self_bounding'),
        *('length', 'host', 'device', 'graph', 'endless_graph', 'complete'),
    )

    def __init__(self, value: Any, parent: _Node | None, step: str, weight: float) -> None:
        self.value, self.parent, self.step, self.weight = value, parent, step, weight
        self.path: str | None = None
        self.length = 0
        self.host = self.device = self.graph = 0.0
        self.sampled = self.self_bounding = self.endless_graph = self.complete = False


class _Walk:
    """Breadth first, so that an object is counted once, under its shortest path."""

    def __init__(self, bounded_types: tuple[type, ...], deadline: float) -> None:
        self._bounded_types, self._deadline = bounded_types, deadline
        self.skipped_types: tuple[type, ...] = (ObjectSizes,)
        self._nodes: list[_Node] = []
        self._next = 0
        # A frame leads to its module's globals, which would get a misleading path.
        self._seen = {id(sys.modules)} | {
            id(vars(module)) for module in sys.modules.copy().values() if type(module) is type(sys)
        }
        self._storages: set[int] = set()
        self._graph_nodes: set[Any] = set()

    def visit(self, roots: Iterable[tuple[str, Any]]) -> None:
        for name, value in roots:
            self._enqueue(value, None, name, 1.0)
        while self._next < min(len(self._nodes), _MAX_OBJECTS):
            if time.thread_time() > self._deadline:
                return
            node = self._nodes[self._next]
            self._next += 1
            node.complete = True
            # Sparse and fake tensors have no storage, and a thread may be changing a container.
            with suppress(Exception):
                self._expand(node)

    def sizes(self) -> ObjectSizes:
        for node in reversed(self._nodes):
            if node.parent is not None:
                node.parent.host += node.host
                node.parent.device += node.device
                node.parent.graph += node.graph
                node.parent.complete &= node.complete
        entries: dict[str, Entry] = {}
        for node in self._nodes:
            parent = node.parent
            if node.host + node.device < _SMALLEST_BYTES and not node.graph:
                continue
            if parent is not None and (parent.path is None or parent.sampled):
                continue
            path = (parent.path or '' if parent else '') + node.step
            if path not in entries:
                node.path = path
                entries[path] = self._entry(node)
        return ObjectSizes(entries)

    def _entry(self, node: _Node) -> Entry:
        parent = node.parent
        above, owner = (parent.path, parent.value) if parent else (None, None)
        node.self_bounding = (
            (parent is not None and parent.self_bounding)
            or is_a(node.value, self._bounded_types)
            or references.is_self_bounding(node.value)
        )
        # A stated bound is only guessed from attribute names, so the items don't inherit it.
        bounded = node.self_bounding or references.is_within_stated_bound(
            node.value, node.step, owner
        )
        kind = type(node.value).__name__
        sizes = node.host, node.device, node.graph
        return Entry(above, kind, node.length, *sizes, node.endless_graph, bounded, node.complete)

    def _enqueue(self, value: Any, parent: _Node | None, step: str, weight: float) -> None:
        if is_scalar(value):
            size = references.own_bytes(value)
            if size < _SMALLEST_BYTES:
                if parent is not None:
                    parent.host += size * weight
                return
        if id(value) not in self._seen and not is_a(value, self.skipped_types):
            self._seen.add(id(value))
            self._nodes.append(_Node(value, parent, step, weight))

    def _expand(self, node: _Node) -> None:
        value = node.value
        if is_a(value, torch.Tensor):
            self._measure_tensor(node)
            return
        node.host += references.own_bytes(value) * node.weight
        count = references.length(value)
        if count:
            stride = -(-count // SAMPLE)
            node.length, node.sampled = count, stride > 1
            weight = node.weight * count / -(-count // stride)
            for step, item in references.items(value, stride):
                self._enqueue(item, node, step, weight)
        if count is None or type(value).__module__ != 'builtins':
            for step, member in references.members(value):
                node.length += count is None
                self._enqueue(member, node, step, node.weight)

    def _measure_tensor(self, node: _Node) -> None:
        tensor = node.value
        if tensor.grad_fn is not None:
            self._count_graph(node)
        address, size = references.storage(tensor)
        if address and address not in self._storages:
            self._storages.add(address)
            if tensor.device.type == 'cpu':
                node.host += size * node.weight
            else:
                node.device += size * node.weight

    def _count_graph(self, node: _Node) -> None:
        """Count nodes instead of bytes, because reading a saved tensor can start recomputation."""
        seen, level, count = self._graph_nodes, {node.value.grad_fn}, 0
        for _ in range(_MAX_GRAPH_DEPTH):
            level = level - seen
            seen |= level
            count += len(level)
            if not level or len(seen) > _MAX_GRAPH_NODES:
                node.endless_graph = bool(level) and count > _MAX_GRAPH_NODES // 2
                break
            level = {earlier for one in level for earlier, _ in one.next_functions if earlier}
        else:
            node.endless_graph = True
        node.graph = count * node.weight
