"""Compare the parts of a config with each other: the splits, the evaluators and the head."""

from __future__ import annotations

from typing import Sequence

from mmengine import Config

from mmoom.commands.check import class_names, keypoints
from mmoom.commands.check.class_names import Names
from mmoom.commands.check.datasets import Split, fewest_classes
from mmoom.commands.check.evaluator import check_evaluator
from mmoom.commands.check.findings import Entry
from mmoom.commands.check.zero_label import compare_zero_labels
from mmoom.commands.config import dicts_in


def compare_parts(config: Config, splits: Sequence[Split], classes: int | None) -> None:
    """`classes` is the number of the head's, if it has one."""
    used = {name for split in splits for names in split.names.values() for name in names.used}
    train = next((split for split in splits if split.name == 'train'), None)
    # A model without a fixed set of classes, such as one that reads a prompt, learns no order.
    has_labels = train is not None and (classes or not config.get('model'))
    sources = train.names.values() if train and has_labels else ()
    trained = next((names for names in sources if names.labels), None)
    scored: list[Names] = []
    for split in splits:
        with split.findings.trying('the class names'):
            for names in split.names.values():
                class_names.judge_names(names, used, split.findings)
                class_names.judge_doubled_names(names, classes, split.findings)
        readings = _check_evaluators(config, split, classes)
        scored += readings
        if train and split is not train:
            compare_zero_labels(train.findings, split.findings, split.name)
        # Where the metrics number the categories themselves, the dataset's labels are unused.
        for names in readings or split.names.values():
            if trained:
                class_names.compare_labels(trained, names, classes, split.findings)
        for (name, file), twin in train.findings.twins.items() if train else ():
            if name == split.name:
                split.findings.add('overlap', Entry(file, f'the same as {twin}' * (twin != file)))
    if train:
        _compare_keypoint_orders(config, train, splits)
        with train.findings.trying('the head'):
            keypoints.compare_head(config.get('model'), train.findings)
            if classes:
                predicted, own = fewest_classes(config) or classes, list(train.names.values())
                class_names.compare_head(classes, predicted, own, scored, train.findings)


def _compare_keypoint_orders(config: Config, train: Split, splits: Sequence[Split]) -> None:
    loaders = [config.get(f'{split.name}_dataloader') for split in splits]
    if not train.names or any('mapping' in one for _, one in dicts_in(loaders)):
        return  # a KeypointConverter gives them another order
    for split in splits:
        for names in split.names.values():
            keypoints.compare_order(next(iter(train.names.values())), names, split.findings)


def _check_evaluators(config: Config, split: Split, classes: int | None) -> list[Names]:
    readings: list[Names] = []
    seen = []
    for key in (f'{name}_evaluator' for name in split.serves if name != 'train'):
        if (evaluator := config.get(key)) and evaluator not in seen:
            seen.append(evaluator)
            with split.findings.trying(key):
                found = check_evaluator(key, evaluator, split, classes)
                readings += [names for names in found if names not in readings]
    return readings
