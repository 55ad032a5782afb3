"""Build a config's datasets, and find the ones inside their wrappers."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

from mmengine import Config
from mmengine.registry import DATASETS, Registry

from mmoom.commands.check.annotations import AnnotationWatch
from mmoom.commands.check.causes import why_unparsed
from mmoom.commands.check.class_names import Names
from mmoom.commands.check.findings import Entry, Findings
from mmoom.commands.check.left_out import leave_out, lists_of
from mmoom.commands.config import dicts_in
from mmoom.commands.failure import describe_error
from mmoom.data.classes import ClassLimits, limits_of
from mmoom.errors import TrainingStopped


@dataclass
class Split:
    """`dataset` is None if the toolbox can't build it, since it has no sample.

    names: by the `id` of each innermost dataset.
    serves: the loaders that read it. Val's dataset is usually test's too.
    """

    name: str
    dataset: Any
    names: dict[int, Names]
    findings: Findings
    serves: list[str]

    @property
    def is_unlabelled(self) -> bool:
        return not self.findings.totals['with targets']


def build_splits(config: Config, path: str) -> list[Split]:
    loaders = {name: config.get(f'{name}_dataloader') for name in ('train', 'val', 'test')}
    settings = {name: one.get('dataset') for name, one in loaders.items() if isinstance(one, dict)}
    if list(settings) == ['test']:
        return [_build_split('test', settings['test'])]
    if not settings:
        raise ValueError(f'{path} has neither a train_dataloader nor a val_dataloader.')
    splits = [_build_train(settings['train'], lists_of(config))] if 'train' in settings else []
    splits += [_build_split('val', settings['val'])] if 'val' in settings else []
    if 'test' not in settings:
        return splits
    if 'val' in settings and settings['test'] == settings['val']:
        splits[-1].serves.append('test')
        return splits
    # Training never reads it, and many configs inherit one whose files they don't have.
    try:
        test = _build_split('test', settings['test'])
        if 'no-samples' not in test.findings.groups:
            return [*splits, test]
        why = 'its dataset has no samples.'
    except ValueError as error:
        why = str(error)
    splits[-1].findings.add('unchecked', Entry('test_dataloader', why))
    return splits


def drop_absent_test(splits: list[Split]) -> None:
    """After the scan. People download a test set's annotations with val's, but not its images."""
    totals = splits[-1].findings.totals
    is_extra = len(splits) > 1 and splits[-1].name == 'test'
    if is_extra and 0 < totals['absent'] == totals['samples'] + totals['unread']:
        first = splits.pop().findings.groups['missing-file'].entries[0]
        why = f'every sample lacks a file, such as {first.file}.'
        splits[-1].findings.add('unchecked', Entry('test_dataloader', why))


def _build_train(settings: Any, lists: Sequence[str]) -> Split:
    try:
        return _build_split('train', settings, lists)
    except TrainingStopped as error:  # this very check may be about to write the list
        split = _build_split('train', settings)
        split.findings.add('unchecked', Entry('train_dataloader', str(error)))
        return split


def _build_split(name: str, settings: Any, lists: Sequence[str] = ()) -> Split:
    if not isinstance(settings, dict):
        raise ValueError(f'{name}_dataloader has no dataset.')
    findings = Findings()
    watch = AnnotationWatch(findings)
    try:
        with watch.watching(_types_in(settings)):
            if lists:
                settings = leave_out(settings, lists, findings)
            dataset = DATASETS.build(copy.deepcopy(settings))
            if hasattr(dataset, 'full_init'):
                dataset.full_init()
    except TrainingStopped:
        raise
    except (Exception, SystemExit) as error:
        if not watch.has_emptied:
            cause = error.__cause__ or error  # older registries wrap it
            hint = ' If that is a class name, metainfo lacks it.' * (type(cause) is KeyError)
            if watch.reading and not hint:
                hint = f'. {watch.reading} {why_unparsed(watch.reading) or "was being read"}.'
            raise ValueError(
                f"the dataset of {name}_dataloader can't be built. {describe_error(cause)}{hint}"
            ) from error
        dataset = None
    return Split(name, dataset, watch.names, findings, [name])


def class_limits(config: Config) -> ClassLimits:
    """From the model's config, since building the model may need a GPU or download weights."""
    return limits_of(
        (f'{path} {settings.get("type")}', settings)
        for path, settings in dicts_in(config.get('model'))
    )


def fewest_classes(config: Config) -> int | None:
    """A mask head may have more classes than the head that gives the labels, and stuff has none."""
    counts = [
        settings.get(key)
        for path, settings in dicts_in(config.get('model'))
        if 'head' in path and 'rpn' not in path
        for key in ('num_classes', 'num_things_classes')
    ]
    return min((count for count in counts if type(count) is int), default=None)


def class_of(settings: Mapping[str, Any], root: Registry) -> type | None:
    kind = settings.get('type')
    if isinstance(kind, str) and kind:
        with root.switch_scope_and_registry(settings.get('_scope_')) as registry:
            kind = registry.get(kind)
    return kind if isinstance(kind, type) else None


def _types_in(settings: Any) -> Iterator[type]:
    """A `type` in metainfo or in a pipeline is not a dataset's."""
    for path, one in dicts_in(settings):
        is_of_a_dataset = not {'metainfo', 'pipeline'} & set(path.split('.'))
        if is_of_a_dataset and (kind := class_of(one, DATASETS)):
            yield kind
