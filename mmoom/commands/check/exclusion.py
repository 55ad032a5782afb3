"""`--exclude-list`: which samples to train without, and the line that leaves them out."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Sequence

from mmoom.commands.check.datasets import Split
from mmoom.commands.check.kinds import KINDS
from mmoom.data.exclude_list import add_to, line_to_paste
from mmoom.integrations.mmengine.file_names import sources_of
from mmoom.utils.text import counted, listed

_NEVER_A_LIST = ('.py', '.json', '.xml', '.yaml', '.yml', '.html', '.htm')
_TRIED = 'through the pipeline'


@dataclass
class Exclusion:
    """`left` is the number of faults that leaving out samples doesn't cure.

    held_out: the splits other than train that have some of them.
    """

    path: str
    files: int
    added: int
    left: int
    held_out: list[str]

    @property
    def hook(self) -> str:
        return line_to_paste(self.path)

    def in_words(self) -> list[str]:
        already = f' It had {self.files - self.added:,} already.' * (self.files > self.added)
        left = f'The list does not cure {counted(self.left, "fault")}: see each fix above.'
        scored = f'It has no file of {listed(self.held_out)}: only training leaves samples out.'
        return [
            f'Added {counted(self.added, "file")} to {self.path}.{already}',
            *[left] * bool(self.left),
            *[scored] * bool(self.held_out),
            'To train without the files in that list, add this to custom_hooks:',
            self.hook,
        ]


def refuse_as_list(path: str) -> None:
    """Before the check, which may take an hour."""
    if Path(path).is_dir() or Path(path).suffix.lower() in _NEVER_A_LIST:
        raise ValueError(f'--exclude-list must be a text file, such as bad.txt, not {path!r}.')


def write_list(path: str, splits: Sequence[Split]) -> Exclusion:
    sources = {Path(names.source).resolve() for split in splits for names in split.names.values()}
    if Path(path).resolve() in sources:
        raise OSError('it is the annotation file of a dataset.')
    files: dict[str, None] = {}
    left, held_out = 0, []
    for split in splits:
        faults = sum(one.count for key, one in split.findings.groups.items() if KINDS[key].is_fault)
        left += faults
        if split.name != 'train':
            held_out += [split.name] * bool(faults)
        elif split.dataset is not None:  # or else the faults have taken all of a source's samples
            images = _to_blame(split)
            files.update(dict.fromkeys(images))
            # A hook can only leave out samples of a training set that it can build.
            left -= 0 if split.findings.totals['unread'] else len(images)
    return Exclusion(path, len(files), len(add_to(path, files)), left, held_out)


def _to_blame(split: Split) -> list[str]:
    """What every sample of a source has, such as a wrong data_root, is no evidence against one."""
    findings = split.findings
    faults = {
        key: group
        for key, group in findings.groups.items()
        if KINDS[key].is_of_a_sample
        if group.count
        if not 1 < findings.totals[_TRIED if key == 'pipeline' else 'read'] <= group.count
    }
    blamed = {key: group.images() for key, group in faults.items()}
    for own in _images_by_source(split) if any(blamed.values()) else ():
        for key, images in blamed.items():
            read = own & findings.seen[_TRIED] if key == 'pipeline' else own
            if len(read) > 1 and read.issubset(images):
                blamed[key] = [image for image in images if image not in read]
    return [image for images in blamed.values() for image in images]


def _images_by_source(split: Split) -> Iterator[set[str]]:
    for source, _ in sources_of(split.dataset):
        if hasattr(source, 'get_data_info'):
            records = map(source.get_data_info, range(len(source)))
            yield {str(one.get('img_path') or one.get('filename')) for one in records}
