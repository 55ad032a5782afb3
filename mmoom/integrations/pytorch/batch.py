"""A batch given as a function's arguments."""

from __future__ import annotations

import os
from typing import Any, Sequence

from torch import Tensor

from mmoom.step.batch_slicing import UnknownLayout, take
from mmoom.step.samples import Sample, largest_value, listed, value_flaws
from mmoom.step.work import Batch
from mmoom.utils.trees import leaves, map_children, tensors_in


class Arguments(Batch):
    """It can be split if each argument has one row or item per sample, or is a plain value."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], may_split: bool = True) -> None:
        self.data = (list(args), kwargs)
        self.size, self.is_understood = 1, False
        if may_split:
            try:
                self.size = _count(next(iter([*args, *kwargs.values()]), None))
                self.select([0])
                targets = tensors_in(self.data)[1:]
                self.is_understood = not any(map(_may_be_an_instance_table, targets))
            except (UnknownLayout, IndexError, TypeError):  # the last from a read-only dict
                pass
        self.size = self.size if self.is_understood else 1

    def select(self, rows: Sequence[int] | None) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self.data
        if rows is None:
            return args, kwargs

        def part_of(argument: Any) -> Any:
            if _holds_fields(argument):
                return map_children(lambda field: take(field, rows, self.size), argument)
            return take(argument, rows, self.size)

        return [part_of(arg) for arg in args], map_children(part_of, kwargs)

    def loads(self) -> list[tuple[int, int]]:
        """Assumes that the largest tensor is the image, and rows of the others are instances."""
        loads = []
        for piece in self._each_sample():
            tensors = sorted(_with_shapes(piece), key=Tensor.numel)
            rows = max((len(target) for target in tensors[:-1] if target.dim()), default=0)
            loads.append((tensors[-1].numel() if tensors else 0, rows))
        return loads

    def samples(self) -> list[Sample]:
        samples = []
        for index, piece in enumerate(self._each_sample()):
            names = [os.fspath(leaf) for leaf in leaves(piece) if _looks_like_a_path(leaf)]
            tensors = _with_shapes(piece)
            images = sorted(tensors, key=Tensor.numel, reverse=True)[:1]
            unnamed = f'sample {index + 1} of the batch' if self.is_understood else 'the batch'
            samples.append(
                Sample(
                    file=listed(names) or unnamed,
                    size=tuple(images[0].shape[-2:]) if images else (),
                    largest=largest_value(images),
                    flaws=[flaw for tensor in tensors for flaw in value_flaws(tensor, 'values')],
                )
            )
        return samples

    def _each_sample(self) -> list[Any]:
        return [self.select([row]) for row in range(self.size)] if self.size > 1 else [self.data]


def _with_shapes(tree: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if not tensor.is_nested]


def _holds_fields(argument: Any) -> bool:
    """Is it a loader's `[images, labels]`, and not a list with one item per sample?"""
    if not isinstance(argument, (list, tuple)) or not argument:
        return False
    if not isinstance(argument[0], Tensor) or not argument[0].dim():
        return False
    kinds = {(item.dim(), item.dtype) if isinstance(item, Tensor) else None for item in argument}
    return len(kinds) > 1


def _count(field: Any) -> int:
    if any(tensor.is_nested for tensor in tensors_in(field)):
        raise UnknownLayout
    if _holds_fields(field):
        return len(field[0])
    if isinstance(field, (list, tuple)) and field and all(isinstance(i, Tensor) for i in field):
        are_images = all(item.dim() == 3 and len(item) <= 4 for item in field)
        if not are_images and len({item.shape[:1] for item in field}) == 1:
            raise UnknownLayout  # may be samples of equal length, or fields of equal type
    if isinstance(field, dict):
        return _count(next(iter(field.values()), None))
    if isinstance(field, (list, tuple)) or (isinstance(field, Tensor) and field.dim()):
        return len(field)
    raise UnknownLayout


def _may_be_an_instance_table(tensor: Tensor) -> bool:
    """YOLO's targets (image, class and box in a row) can by chance have one row per image."""
    return tensor.dim() == 2 and tensor.shape[1] == 6 and tensor.is_floating_point()


def _looks_like_a_path(value: Any) -> bool:
    is_text = isinstance(value, str)
    return isinstance(value, os.PathLike) or (is_text and 1 < len(os.path.splitext(value)[1]) < 7)
