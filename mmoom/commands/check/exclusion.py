"""`--exclude-list`: which samples to train without, and the line that leaves them out."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from mmoom.commands.check.datasets import Split
from mmoom.commands.check.kinds import KINDS
from mmoom.data.exclude_list import add_to, line_to_paste
from mmoom.utils.text import counted

_NEVER_A_LIST = ('.py', '.json', '.xml', '.yaml', '.yml', '.html', '.htm')


@dataclass
class Exclusion:
    """`left` is the number of faults that leaving out samples doesn't cure."""

    path: str
    files: int
    added: int
    left: int

    @property
    def hook(self) -> str:
        return line_to_paste(self.path)

    def in_words(self) -> list[str]:
        already = f' It had {self.files - self.added:,} already.' * (self.files > self.added)
        left = f'The list does not cure {counted(self.left, "fault")}: see each fix above.'
        return [
            f'Added {counted(self.added, "file")} to {self.path}.{already}',
            *[left] * bool(self.left),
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
    left = 0
    for split in splits:
        totals = split.findings.totals
        for key, group in split.findings.groups.items():
            if not KINDS[key].is_fault:
                continue
            read = totals['through the pipeline' if key == 'pipeline' else 'read']
            # What every sample has, such as a wrong data_root, is no evidence against any file.
            is_of_samples = KINDS[key].is_of_a_sample and not 1 < read <= group.count
            images = group.images() if is_of_samples else []
            files.update(dict.fromkeys(images))
            # A hook can only leave out samples of a training set that could be built.
            is_cured = split.name == 'train' and not totals['unread']
            left += group.count - len(images) * is_cured
    return Exclusion(path, len(files), len(add_to(path, files)), left)
