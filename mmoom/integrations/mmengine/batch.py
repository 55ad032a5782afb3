"""An OpenMMLab batch: its size, its samples, and the model's input for each part."""

from __future__ import annotations

import functools
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ContextManager, Iterator, Sequence

from torch import Tensor, nn

from mmoom.batch.base import Batch, Part
from mmoom.batch.records import values_in
from mmoom.batch.samples import Contents, Sample
from mmoom.batch.slicing import UnknownLayout, is_clear
from mmoom.batch.waiting import Waiting
from mmoom.data.classes import class_names_of
from mmoom.integrations.mmengine.batch_layout import count_samples, select
from mmoom.integrations.mmengine.file_names import mixes_images
from mmoom.integrations.mmengine.sample_flaws import describe
from mmoom.integrations.mmengine.targets import Targets, host_targets, targets_of
from mmoom.memory.allocation_errors import with_second_try
from mmoom.utils.patching import patched


@dataclass(eq=False)
class MMBatch(Batch):
    data: Any
    metainfo: list[dict[str, Any]] | None = None  # per sample, if collation dropped it
    dataset: Any = None  # where the samples came from
    unloaded: Sequence[Sample] = ()
    _preprocessed: Waiting | None = None

    how_to_tell = (
        'Let the collate function return dict(inputs=..., data_samples=...), where `inputs` has '
        'a row or an item for each sample, and `data_samples` is a list with one item for each.'
    )

    @functools.cached_property
    def is_understood(self) -> bool:  # type: ignore[override]
        return is_clear(lambda: select(self.data, [0]))

    @functools.cached_property
    def size(self) -> int:  # type: ignore[override]
        return count_samples(self.data) if self.is_understood else 1

    def loads(self) -> list[tuple[int, int]]:
        samples = with_second_try(lambda: list(self._each_sample()))
        return [(sum(i.numel() for i in images), targets.count) for images, targets in samples]

    def samples(self) -> list[Sample]:
        mixed = mixes_images(self.dataset)
        return [
            describe(index, images, targets, mixed)
            for index, (images, targets) in enumerate(self._each_sample())
        ]

    def contents(self) -> Contents:
        try:
            count = count_samples(self.data)
        except (UnknownLayout, TypeError):
            count = 1
        return Contents(count, host_targets(self.data), self.unloaded)

    def only(self, rows: Sequence[int]) -> MMBatch:
        metainfo = self.metainfo and [self.metainfo[row] for row in rows]
        return MMBatch(select(self.data, rows), metainfo, self.dataset)

    def holding(self, data: Any) -> MMBatch:
        return MMBatch(data, dataset=self.dataset)

    def class_names(self) -> Sequence[str]:
        return class_names_of(self.dataset)

    def serving(self, part: Part, preprocessor: nn.Module | None) -> ContextManager[Any]:
        """Give the data for the model's step. With a preprocessor, select `rows` from its output.

        Padding and batch augmentations depend on the whole batch, so it is preprocessed once.
        """
        if part.rows is not None and preprocessor is not None:
            return self._serving_rows(part.source, part.rows, preprocessor)
        return nullcontext(self.data if part.samples is None else select(self.data, part.samples))

    def forget(self) -> None:
        self._preprocessed = None

    @contextmanager
    def _serving_rows(
        self, source: Sequence[int] | None, rows: Sequence[int], preprocessor: nn.Module
    ) -> Iterator[Any]:
        forward = preprocessor.forward

        def preprocess(data: Any, *args: Any, **kwargs: Any) -> Any:
            if self._preprocessed is None:
                whole = select(data, range(count_samples(data)))  # a copy, as it may be changed
                self._preprocessed = Waiting(forward(whole, *args, **kwargs))
            try:
                if count_samples(self._preprocessed.data) == count_samples(data):
                    return self._preprocessed.part(lambda whole: select(whole, rows))
            except UnknownLayout:
                pass
            return forward(select(data, rows), *args, **kwargs)

        with patched(preprocessor, 'forward', preprocess):
            yield self.data if source is None else select(self.data, source)

    def _each_sample(self) -> Iterator[tuple[list[Tensor], Targets]]:
        pieces = (
            [self.data] if self.size == 1 else [select(self.data, [i]) for i in range(self.size)]
        )
        for index, piece in enumerate(pieces):
            inputs = piece.get('inputs', piece) if isinstance(piece, dict) else piece
            targets = targets_of(piece)
            if self.metainfo is not None and len(self.metainfo) == len(pieces):
                targets.metainfo = [self.metainfo[index]]
            yield [leaf for leaf in values_in(inputs) if isinstance(leaf, Tensor)], targets
