"""All the checks of one split."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Mapping, Sequence

from mmoom.commands.check.annotations import source_of
from mmoom.commands.check.datasets import Split
from mmoom.commands.check.findings import Entry, Findings, Group
from mmoom.commands.check.metrics import metrics_in
from mmoom.commands.check.overlap import Overlap
from mmoom.commands.check.parallel import run_on_all_cores
from mmoom.commands.check.pipeline import PipelineCheck
from mmoom.commands.check.pixels import judge_pixels
from mmoom.commands.check.records import RecordCheck
from mmoom.data.classes import ClassLimits
from mmoom.integrations.mmengine.file_names import sources_of

_THROUGH_THE_PIPELINE = 100


def scan_splits(
    config: Mapping[str, Any], splits: Sequence[Split], limits: ClassLimits, names_all: bool
) -> None:
    """`names_all` keeps the name of every faulty file, and not only the first ones."""
    built = {split.name: split for split in splits if split.dataset is not None}
    train = built.pop('train', None)
    for name, split in built.items():
        metrics = [one for one, _ in metrics_in(config.get(f'{name}_evaluator'), None)]
        only_writes = bool(metrics) and all(one.get('format_only') for one in metrics)
        with split.findings.trying('test_dataloader') if name == 'test' else nullcontext():
            _scan(split, limits, Overlap(), name == 'test' or only_writes, names_all)
    if train:
        overlap = Overlap({name: split.findings.fingerprints for name, split in built.items()})
        _scan(train, limits, overlap, False, names_all)
        _note_last_batch(train, config['train_dataloader'])


def _scan(
    split: Split, limits: ClassLimits, overlap: Overlap, may_be_unlabelled: bool, names_all: bool
) -> None:
    dataset, findings = split.dataset, split.findings
    if not hasattr(dataset, '__len__'):
        raise ValueError(f"the {split.name} dataset has no length, so it can't be read by index.")
    # Wrappers repeat and mix samples, so each file is read once, in the dataset that holds it.
    sources = list(sources_of(dataset))
    has_records = all(hasattr(source, 'get_data_info') for source, _ in sources)
    for source, transforms in sources if has_records else ():
        check = RecordCheck(source, transforms, limits, overlap, may_be_unlabelled)
        found = run_on_all_cores(check, range(len(source)), f'{split.name}: files', names_all)
        findings.merge(found)
        findings.totals['samples'] += len(source)
    # Of all the sources together, since one of them may be unlabelled on purpose.
    if not may_be_unlabelled:
        _note_no_targets(findings, source_of(sources[0][0]), 'in its annotations')
        if 0 < findings.totals['instances'] == findings.totals['ignored instances']:
            findings.add('all-ignored', Entry(source_of(sources[0][0]), _why_ignored(findings)))

    count = len(dataset)
    stride = -(-count // _THROUGH_THE_PIPELINE) if has_records and count else 1
    indices = range(0, count, stride)
    unsafe = set(findings.groups.get('instance-mask', Group()).images())
    check_whole = PipelineCheck(dataset, limits, not has_records, unsafe)
    found = run_on_all_cores(check_whole, indices, f'{split.name}: pipeline', names_all)
    if split.name == 'train' and 'no-targets' not in findings.groups:
        _note_no_targets(found, source_of(sources[0][0]), 'after the pipeline')
    _drop_repeats(found, findings)
    if may_be_unlabelled and has_records:  # the records have shown any real label that is wrong
        found.groups.pop('label', None)
    findings.merge(found)
    findings.totals['samples'] += 0 if has_records else count
    findings.totals['read'] += findings.totals['samples']
    if not count and not findings.totals['read'] and 'no-samples' not in findings.groups:
        findings.add('no-samples', Entry(source_of(dataset), ''))

    judge_pixels(findings)
    for kind, best in findings.ranked.items():
        findings.groups[kind] = Group(len(best), [entry for _, entry in best])


def _note_last_batch(split: Split, loader: Mapping[str, Any]) -> None:
    batches, size = loader.get('batch_sampler') or {}, loader.get('batch_size', 1)
    is_endless = 'Infinite' in str((loader.get('sampler') or {}).get('type'))
    if is_endless or loader.get('drop_last') or batches.get('drop_last') or type(size) is not int:
        return
    if size > 1 and len(split.dataset) % size == 1:
        detail = f'{len(split.dataset):,} samples at a batch size of {size}'
        split.findings.add('last-batch', Entry('train_dataloader', detail))


def _drop_repeats(found: Findings, earlier: Findings) -> None:
    """A fault that the records have shown would be listed twice, or under a mosaic's main image."""
    for kind, group in earlier.groups.items():
        if group.count:
            found.groups.pop(kind, None)
    found.groups['pipeline'].discard(earlier.faulty_images())


def _note_no_targets(found: Findings, source: str, where: str) -> None:
    if found.totals['without targets'] and not found.totals['with targets']:
        detail = f'none of {found.totals["without targets"]:,} samples has one {where}'
        found.add('no-targets', Entry(source, detail))


def _why_ignored(findings: Findings) -> str:
    causes = (findings.groups.get(kind) for kind in ('crowds', 'dropped-mask', 'dropped-box'))
    first = next(group.entries[0].detail for group in causes if group and group.entries)
    return f'all {findings.totals["instances"]:,} are. For example, {first}'
