"""Readings that a test writes, in place of a machine's."""

from types import SimpleNamespace

from mmoom.memory.host_limits import Room

MIB = 2**20
GIB = 2**30


class ScriptedGauges:
    """Each gauge is a function of `iteration`. Memory runs out when one reaches `capacity`."""

    device_name = 'cuda:0'

    def __init__(self, capacity=64 * GIB, **curves):
        self.capacity, self.curves = capacity, curves
        self.iteration = 0
        self.workers = SimpleNamespace(pids=frozenset())

    def read(self, everything=False):
        return {name: int(curve(self.iteration)) for name, curve in self.curves.items()}

    def room(self, gauge):
        return Room(self.capacity - max(self.read().values()), self.capacity, 'the limit')

    def overlook_host_peak(self):
        pass
