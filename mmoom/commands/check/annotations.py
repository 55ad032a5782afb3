"""Watch a toolbox read its annotations, to learn what it drops without a word."""

from __future__ import annotations

import difflib
import functools
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Iterator, Sequence
from xml.etree import ElementTree

import numpy as np

from mmoom.commands.check.findings import Entry, Findings
from mmoom.data import boxes
from mmoom.data.classes import class_names_of
from mmoom.data.files import MISSING, file_flaw
from mmoom.utils.patching import patched
from mmoom.utils.text import counted, listed

_UNREAD = 'mmoom_unread'


@dataclass
class Names:
    """The class names of one dataset: those of its config, and those in its annotations.

    declared: the annotations' own list of classes in the order of its labels, if they have one.
    """

    source: str
    wanted: Sequence[str]
    used: Counter[str] = field(default_factory=Counter)
    declared: Sequence[str] | None = None


class AnnotationWatch:
    """It knows COCO's and Pascal VOC's raw records. Of other formats it sees only the filter."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.names: dict[int, Names] = {}
        self.has_emptied = False

    @contextmanager
    def watching(self, kinds: Iterable[type]) -> Iterator[None]:
        """Wrappers build their datasets themselves, so the classes are patched."""
        spies: dict[str, Callable[..., Any]] = dict(
            load_data_list=self._load, parse_data_info=self._parse, filter_data=self._filter
        )
        originals = [
            (kind, name, getattr(kind, name))
            for kind in set(kinds)
            for name in spies
            if hasattr(kind, name)
        ]
        with ExitStack() as stack:
            for kind, name, method in originals:
                stack.enter_context(patched(kind, name, _spied(kind, method, spies[name])))
            yield

    def _load(self, dataset: Any, load: Callable[[], Any]) -> Any:
        records = [one for one in load() if not (isinstance(one, dict) and _UNREAD in one)]
        names = self._names_of(dataset)
        if isinstance(folders := getattr(dataset, 'folder_to_idx', None), dict):
            # Folders may have ids for names, so only another order of the same names is of note.
            is_reordered = sorted(folders) == sorted(names.wanted)
            names.declared = list(folders) if is_reordered else None
        return records

    def _parse(self, dataset: Any, parse: Callable[[], Any], raw: Any) -> Any:
        try:
            record = parse()
        except Exception as error:
            if (entry := _unreadable(raw, error)) is None:
                raise
            kind = 'missing-file' if entry.detail == MISSING else 'damaged-annotation'
            self._findings.add(kind, entry)
            return {_UNREAD: True}
        if isinstance(record, dict) and isinstance(raw, dict) and 'instances' in record:
            if 'raw_ann_info' in raw and hasattr(getattr(dataset, 'coco', None), 'cats'):
                self._compare_coco(dataset, raw['raw_ann_info'], record)
            elif 'xml_path' in record and '://' not in record['xml_path']:
                objects = ElementTree.parse(record['xml_path']).findall('object')
                self._note_names(dataset, [one.findtext('name') or '' for one in objects], record)
        return record

    def _filter(self, dataset: Any, keep: Callable[[], Any]) -> Any:
        before, kept = list(dataset.data_list), keep()
        remaining = set(map(_file_of, kept))
        for record in before:
            if _file_of(record) not in remaining:
                why = '' if record.get('instances', True) else 'it has no instance'
                self._findings.add('dropped-sample', Entry(_file_of(record), why))
        if not kept:
            self.has_emptied = True
            detail = f'{len(before):,} were read, and all were filtered out' if before else ''
            self._findings.add('no-samples', Entry(source_of(dataset), detail))
        return kept

    def _compare_coco(self, dataset: Any, raw: Sequence[Any], record: dict[str, Any]) -> None:
        categories, names = dataset.coco.cats, self._names_of(dataset)
        if names.declared is None:
            names.declared = [str(category['name']) for category in categories.values()]
        ids = [one.get('category_id') for one in raw]
        used = [str(categories[i]['name']) if i in categories else f'category {i}' for i in ids]
        unwanted = self._note_names(dataset, used, record)
        if len(raw) - unwanted <= len(record['instances']):
            return
        given = [one['bbox'] for one, name in zip(raw, used) if name in names.wanted]
        corners = np.array(given, float).reshape(-1, 4)
        corners[:, 2:] += corners[:, :2]
        flaws = boxes.box_flaws(corners, (record['height'], record['width']))
        words = [boxes.in_words(kind, len(rows)) for kind, rows in flaws.items()]
        count = len(raw) - unwanted - len(record['instances'])
        detail = f'{count:,} dropped: {", ".join(words) or "tiny, or marked to be ignored"}'
        self._findings.add('dropped-box', Entry(_file_of(record), detail))

    def _note_names(self, dataset: Any, used: list[str], record: dict[str, Any]) -> int:
        """Returns how many instances are of classes that the config lacks."""
        names = self._names_of(dataset)
        names.used.update(used)
        if unwanted := [name for name in used if name not in names.wanted]:
            detail = listed([f'{n} of {name!r}' for name, n in Counter(unwanted).items()], most=5)
            self._findings.add('dropped-class', Entry(_file_of(record), detail))
        return len(unwanted)

    def _names_of(self, dataset: Any) -> Names:
        if id(dataset) not in self.names:
            self.names[id(dataset)] = Names(source_of(dataset), class_names_of(dataset))
            if isinstance(text := dataset.metainfo.get('classes'), str):
                detail = f'classes is the text {text!r}, and not a tuple. Write ({text!r},)'
                self._findings.add('class-names', Entry(source_of(dataset), detail))
                self.names[id(dataset)].wanted = [text]
        return self.names[id(dataset)]


def judge_names(names: Names, used_anywhere: set[str], findings: Findings) -> None:
    """A class may be rare, and a config may take only some classes. Both together are a fault."""
    known = list(names.used if names.declared is None else names.declared)
    spare = {name.lower().strip(): name for name in known if name not in names.wanted}
    for name in names.wanted if known else ():
        if name in known:
            if names.used and not names.used[name]:
                findings.add('unused-class', Entry(names.source, repr(name)))
            continue
        near = difflib.get_close_matches(name.lower().strip(), spare, 1, 0.8)
        is_mismatch = bool(spare) and (bool(near) or name not in used_anywhere)
        # A declared class that is missing moves the labels of those after it.
        shifts = names.declared is not None and any(
            later in known for later in names.wanted[names.wanted.index(name) :]
        )
        if not is_mismatch and not shifts:
            findings.add('unused-class', Entry(names.source, repr(name)))
            continue
        theirs = [spare[near[0]]] if near else list(spare.values()) or known
        detail = f'{name!r} is not in the annotations, which have {listed(_quoted(theirs), 8)}'
        findings.add('class-names', Entry(names.source, detail))
    order = [name for name in names.declared or () if name in names.wanted]
    if order != [name for name in names.wanted if name in order]:
        detail = f'the {counted(len(order), "label")} stand for {listed(_quoted(order), 8)}'
        findings.add('class-order', Entry(names.source, detail))


def source_of(dataset: Any) -> str:
    prefixes = getattr(dataset, 'data_prefix', None)
    folder = prefixes.get('img_path') if isinstance(prefixes, dict) else None
    given, root = getattr(dataset, 'ann_file', None), getattr(dataset, 'data_root', None)
    return str(given or folder or root or type(dataset).__name__)


def _spied(kind: type, method: Callable[..., Any], spy: Callable[..., Any]) -> Callable[..., Any]:
    def call(dataset: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(method, dataset, *args, **kwargs)
        # A subclass that calls `super()` is watched once, by its own patch.
        is_plain = type(dataset) is kind and not kwargs and len(args) <= 1
        return spy(dataset, run, *args) if is_plain else run()

    return call


def _unreadable(raw: Any, error: Exception) -> Entry | None:
    detail = f'{type(error).__name__}: {error}'
    if not isinstance(raw, dict):
        return None
    if 'xml_path' in raw:
        missed = getattr(error, 'filename', None) if isinstance(error, OSError) else None
        path = str(missed or raw['xml_path'])
        return Entry(path, MISSING if file_flaw(path) == MISSING else detail)
    name = raw.get('raw_img_info', {}).get('file_name')
    return Entry(str(name), detail) if name else None


def _file_of(record: Any) -> str:
    return str(record.get('img_path', record.get('img_id', '')))


def _quoted(names: Iterable[str]) -> list[str]:
    return [repr(name) for name in names]
