"""The old path of TensorMeter."""

from mmoom.memory.tensor_meter import TensorMeter

__all__ = ['TensorMeter']
