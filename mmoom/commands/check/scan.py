"""All the checks of one split."""

from __future__ import annotations

from typing import Any, Mapping

from mmoom.commands.check.annotations import source_of
from mmoom.commands.check.datasets import Split, sources_of
from mmoom.commands.check.findings import Entry, Findings, Group
from mmoom.commands.check.kinds import KINDS
from mmoom.commands.check.parallel import run_on_all_cores
from mmoom.commands.check.pipeline import PipelineCheck
from mmoom.commands.check.pixels import judge_pixels
from mmoom.commands.check.records import RecordCheck
from mmoom.data.classes import ClassLimits

_THROUGH_THE_PIPELINE = 100


def scan(split: Split, limits: ClassLimits) -> None:
    dataset, findings = split.dataset, split.findings
    if not hasattr(dataset, '__len__'):
        raise ValueError(f"the {split.name} dataset has no length, so it can't be read by index.")
    # Wrappers repeat and mix samples, so each file is read once, in the dataset that holds it.
    sources = list(sources_of(dataset))
    has_records = all(hasattr(source, 'get_data_info') for source, _ in sources)
    for source, transforms in sources if has_records else ():
        check = RecordCheck(source, transforms, limits)
        found = run_on_all_cores(check, range(len(source)), f'{split.name}: files')
        findings.merge(found)
        findings.totals['samples'] += len(source)
    # Of all the sources together, since one of them may be unlabelled on purpose.
    _note_no_targets(findings, source_of(sources[0][0]), 'in its annotations')

    count = len(dataset)
    stride = -(-count // _THROUGH_THE_PIPELINE) if has_records and count else 1
    indices = range(0, count, stride)
    check_whole = PipelineCheck(dataset, limits, is_all=not has_records)
    found = run_on_all_cores(check_whole, indices, f'{split.name}: pipeline')
    if split.name == 'train' and 'no-targets' not in findings.groups:
        _note_no_targets(found, source_of(sources[0][0]), 'after the pipeline')
    _drop_repeats(found, findings)
    findings.merge(found)
    findings.totals['samples'] += 0 if has_records else count
    findings.totals['through the pipeline'] = len(indices)
    if not count and 'no-samples' not in findings.groups:
        findings.add('no-samples', Entry(source_of(dataset), ''))

    judge_pixels(findings)
    for kind, best in findings.ranked.items():
        findings.groups[kind] = Group(len(best), [entry for _, entry in best])


def note_last_batch(split: Split, loader: Mapping[str, Any]) -> None:
    batches, size = loader.get('batch_sampler') or {}, loader.get('batch_size', 1)
    is_endless = 'Infinite' in str((loader.get('sampler') or {}).get('type'))
    if is_endless or loader.get('drop_last') or batches.get('drop_last') or type(size) is not int:
        return
    if size > 1 and len(split.dataset) % size == 1:
        detail = f'{len(split.dataset):,} samples at a batch size of {size}'
        split.findings.add('last-batch', Entry('train_dataloader', detail))


def _drop_repeats(found: Findings, earlier: Findings) -> None:
    """A fault that the records have shown would be listed twice, or under a mosaic's main image."""
    for kind in earlier.groups:
        found.groups.pop(kind, None)
    faulty = (group for kind, group in earlier.groups.items() if KINDS[kind].is_fault)
    named = {entry.file for group in faulty for entry in group.entries}
    found.groups['pipeline'].discard(named)


def _note_no_targets(found: Findings, source: str, where: str) -> None:
    if found.totals['without targets'] and not found.totals['with targets']:
        detail = f'none of {found.totals["without targets"]:,} samples has one {where}'
        found.add('no-targets', Entry(source, detail))
