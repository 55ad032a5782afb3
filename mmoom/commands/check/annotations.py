"""Watch a toolbox read its annotations, to learn what it drops without a word."""

from __future__ import annotations

import functools
import os
from collections import Counter
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterable, Iterator, Sequence
from xml.etree import ElementTree

import numpy as np

from mmoom.commands.check.causes import why_missing, why_unreadable
from mmoom.commands.check.class_names import Names
from mmoom.commands.check.coco_file import note_coco_file, note_repeated_ids
from mmoom.commands.check.findings import Entry, Findings
from mmoom.commands.check.keypoints import why_dropped
from mmoom.data import boxes
from mmoom.data.classes import class_names_of
from mmoom.data.files import MISSING, file_flaw
from mmoom.utils.patching import patched
from mmoom.utils.text import listed

_UNREAD = 'mmoom_unread'


class AnnotationWatch:
    """It knows COCO's and Pascal VOC's raw records. Of other formats it sees only the filter."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.names: dict[int, Names] = {}
        self.has_emptied = False
        self.reading = ''  # the annotation file that is being read
        self._seen: set[int] = set()
        self._sizeless: set[str] = set()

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
        self.reading = str(getattr(dataset, 'ann_file', None) or '')
        records = [one for one in load() if not (isinstance(one, dict) and _UNREAD in one)]
        self.reading = ''
        for record in records:
            if isinstance(record, dict):
                self._note_zero_size(record, _file_of(record))
        names = self._names_of(dataset)
        if isinstance(folders := getattr(dataset, 'folder_to_idx', None), dict):
            # Folders may have ids for names, so only another order of the same names is of note.
            is_reordered = sorted(folders) == sorted(names.wanted)
            names.declared, names.labels = list(folders) if is_reordered else None, list(folders)
        elif not names.labels and any(map(_is_labelled_by_name, records[:1])):
            names.labels = names.wanted
        return records

    def _parse(self, dataset: Any, parse: Callable[[], Any], raw: Any) -> Any:
        if not isinstance(raw, dict):
            return parse()
        # mmpose parses one instance at a time, and takes None for one to pass over.
        is_of_an_instance = isinstance(raw.get('raw_ann_info'), dict)
        if id(dataset) not in self._seen:
            self._seen.add(id(dataset))
            with self._findings.trying(source_of(dataset)):
                self._read_coco_file(dataset)
        try:
            record = parse()
        except Exception as error:
            if not self._note_unreadable(dataset, raw, error):
                raise
            return None if is_of_an_instance else {_UNREAD: True}
        with self._findings.trying(source_of(dataset)):
            if is_of_an_instance:
                self._note_zero_size(raw.get('raw_img_info', {}), _image_of(dataset, raw))
                if why := why_dropped(raw['raw_ann_info']):
                    self._findings.add('dropped-box', Entry(_image_of(dataset, raw), why))
            elif isinstance(record, dict) and 'instances' in record:
                if 'raw_ann_info' in raw and hasattr(getattr(dataset, 'coco', None), 'cats'):
                    self._compare_coco(dataset, raw['raw_ann_info'], record)
                elif 'xml_path' in record and '://' not in record['xml_path']:
                    objects = ElementTree.parse(record['xml_path']).findall('object')
                    used = [one.findtext('name') or '' for one in objects]
                    self._note_names(dataset, used, record)
        return record

    def _filter(self, dataset: Any, keep: Callable[[], Any]) -> Any:
        before, kept = list(dataset.data_list), keep()
        remaining = set(map(_file_of, kept)) | self._sizeless
        self._findings.totals['read'] += len(before) - len(kept)
        for record in before:
            if _file_of(record) not in remaining:
                self._findings.add('dropped-sample', Entry(_file_of(record), _why_filtered(record)))
        if not kept:
            self.has_emptied = True
            # With no sample left after these, the faults that took them are the cause.
            if not self._sizeless and not self._findings.totals['unread']:
                detail = f'{len(before):,} were read, and all were filtered out' if before else ''
                self._findings.add('no-samples', Entry(source_of(dataset), detail))
        return kept

    def _read_coco_file(self, dataset: Any) -> None:
        coco = getattr(dataset, 'coco', None)
        if not isinstance(content := getattr(coco, 'dataset', None), dict):
            return
        note_coco_file(content, source_of(dataset), self._findings)
        note_repeated_ids(content, getattr(coco, 'anns', {}), source_of(dataset), self._findings)
        names = self._names_of(dataset)
        if isinstance(labels := getattr(dataset, 'cat2label', None), dict):
            categories = {one['id']: str(one['name']) for one in content.get('categories', ())}
            names.declared = list(categories.values())
            names.labels = [categories[key] for key in sorted(labels, key=labels.__getitem__)]
        elif len(content.get('categories', ())) == 1:
            names.keypoints = [
                str(name) for name in content['categories'][0].get('keypoints') or ()
            ]

    def _note_unreadable(self, dataset: Any, raw: dict[str, Any], error: Exception) -> bool:
        if not (image := _image_of(dataset, raw)):
            return False
        xml_path = str(raw.get('xml_path', ''))
        missed = getattr(error, 'filename', None) if isinstance(error, OSError) else None
        path = str(missed or xml_path or image)
        if xml_path and file_flaw(path) == MISSING:
            self._findings.add('missing-file', Entry(path, why_missing(path), picture=image))
            self._findings.totals['absent'] += 1
        else:
            detail = why_unreadable(error, xml_path)
            self._findings.add('damaged-annotation', Entry(path, detail, picture=image))
        self._findings.totals.update(['unread', 'read'])
        return True

    def _note_zero_size(self, image: dict[str, Any], file: str) -> None:
        if _has_no_size(image) and file not in self._sizeless:
            self._sizeless.add(file)
            detail = f'its width is {image.get("width")}, and its height {image.get("height")}'
            self._findings.add('zero-size', Entry(file, detail))

    def _compare_coco(self, dataset: Any, raw: Sequence[Any], record: dict[str, Any]) -> None:
        categories, names = dataset.coco.cats, self._names_of(dataset)
        raw = [one for one in raw if one.get('category_id') in categories]  # the rest are orphans
        used = [str(categories[one['category_id']]['name']) for one in raw]
        unwanted = self._note_names(dataset, used, record)
        if len(raw) - unwanted <= len(record['instances']) or _has_no_size(record):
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


def _image_of(dataset: Any, raw: dict[str, Any]) -> str:
    """The path that its record would have had."""
    if 'xml_path' in raw:
        return os.path.join(getattr(dataset, 'sub_data_root', ''), raw.get('file_name', ''))
    name = raw.get('raw_img_info', {}).get('file_name')
    return os.path.join(dataset.data_prefix.get('img') or '', str(name)) if name else ''


def _has_no_size(image: dict[str, Any]) -> bool:
    sides = (image.get('width'), image.get('height'))
    return any(isinstance(side, (int, float)) and not side for side in sides)


def _is_labelled_by_name(record: Any) -> bool:
    return isinstance(record, dict) and ('instances' in record or bool(record.get('label_map')))


def _why_filtered(record: Any) -> str:
    if not record.get('instances', True):
        return 'it has no instance'
    return f'{record["width"]} wide and {record.get("height")} high' if 'width' in record else ''


def _file_of(record: Any) -> str:
    return str(record.get('img_path', record.get('img_id', '')))
