"""Build a config's datasets, and find the ones inside their wrappers."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any, Iterator

from mmengine import Config
from mmengine.registry import DATASETS

from mmoom.commands.check.annotations import AnnotationWatch, Names
from mmoom.commands.check.findings import Findings
from mmoom.commands.config import dicts_in
from mmoom.commands.failure import describe_error
from mmoom.data.classes import ClassLimits, limits_of
from mmoom.integrations.mmengine.file_names import transforms_of, wrapped_by


@dataclass
class Split:
    """`dataset` is None if the toolbox can't build it, since it has no sample."""

    name: str
    dataset: Any
    names: list[Names]
    findings: Findings


def build_split(config: Config, name: str) -> Split:
    settings = config[f'{name}_dataloader'].get('dataset')
    if not isinstance(settings, dict):
        raise ValueError(f'{name}_dataloader has no dataset.')
    findings = Findings()
    watch = AnnotationWatch(findings)
    try:
        with watch.watching(_types_in(settings)):
            dataset = DATASETS.build(copy.deepcopy(settings))
            if hasattr(dataset, 'full_init'):
                dataset.full_init()
    except (Exception, SystemExit) as error:
        if not watch.has_emptied:
            cause = error.__cause__ or error  # older registries wrap it
            hint = ' If that is a class name, metainfo lacks it.' * (type(cause) is KeyError)
            raise ValueError(
                f"the dataset of {name}_dataloader can't be built. {describe_error(cause)}{hint}"
            ) from error
        dataset = None
    return Split(name, dataset, list(watch.names.values()), findings)


def sources_of(dataset: Any, later: tuple[Any, ...] = ()) -> Iterator[tuple[Any, list[Any]]]:
    """Each innermost dataset, with the transforms that its samples go through."""
    transforms = (*transforms_of(dataset), *later)
    if not (inner := wrapped_by(dataset)):
        yield dataset, list(transforms)
    for one in inner:
        yield from sources_of(one, transforms)


def class_limits(config: Config) -> ClassLimits:
    """From the model's config, since building the model may need a GPU or download weights."""
    return limits_of(
        (f'{path} {settings.get("type")}', settings)
        for path, settings in dicts_in(config.get('model'))
    )


def _types_in(settings: Any) -> Iterator[type]:
    for path, one in dicts_in(settings):
        if 'type' in one and 'pipeline' not in path:
            kind = one['type']
            if isinstance(kind, str):
                with DATASETS.switch_scope_and_registry(one.get('_scope_')) as registry:
                    kind = registry.get(kind)
            if isinstance(kind, type):
                yield kind
