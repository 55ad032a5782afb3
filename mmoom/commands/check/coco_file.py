"""Find what a COCO file's lists say of each other. A dataset looks up ids, and drops the rest."""

from __future__ import annotations

from collections import Counter
from typing import Any, Mapping

from mmoom.commands.check.findings import Entry, Findings
from mmoom.utils.text import counted


def note_coco_file(content: Mapping[str, Any], source: str, findings: Findings) -> None:
    files: dict[Any, Any] = {}
    for image in content.get('images', ()):
        name = image.get('file_name')
        if files.setdefault(image['id'], name) != name:
            detail = f'{files[image["id"]]} and {name} both have the image id {image["id"]!r}'
            findings.add('wrong-id', Entry(source, detail))
    annotations = content.get('annotations') or ()
    _note_orphans('image', Counter(one['image_id'] for one in annotations), files, source, findings)

    names = {one['id']: one.get('name') for one in content.get('categories', ())}
    # A panoptic annotation is of a whole image, and has no category.
    used = Counter(one['category_id'] for one in annotations if 'category_id' in one)
    if names:
        _note_orphans('category', used, names, source, findings)
    crowds = Counter(one.get('category_id') for one in annotations if one.get('iscrowd'))
    for key, count in crowds.items():
        if key in names and 2 * count > used[key]:
            detail = f'{count:,} of the {used[key]:,} of {names[key]!r} have iscrowd=1'
            findings.add('crowds', Entry(source, detail))


def note_repeated_ids(
    content: Mapping[str, Any], by_id: Mapping[Any, Any], source: str, findings: Findings
) -> None:
    """`by_id` is the toolbox's index, which keeps only the last annotation with each id."""
    lost = [
        one['id']
        for one in content.get('annotations') or ()
        if isinstance(kept := by_id.get(one.get('id')), dict) and kept is not one and kept != one
    ]
    if lost:
        detail = (
            f'a later annotation with the same id replaces {counted(len(lost), "annotation")}, '
            f'such as one with the id {lost[0]!r}'
        )
        findings.add('wrong-id', Entry(source, detail))


def _note_orphans(
    noun: str, used: Counter[Any], known: Mapping[Any, Any], source: str, findings: Findings
) -> None:
    """People take an image or a category out on purpose. A fault is an id that nearly matches."""
    if not (orphans := [key for key in used if key not in known]):
        return
    spelt = {str(key).strip(): key for key in known}
    is_shifted = noun == 'category' and _are_off_by_one(used, known)
    for key in orphans:
        words = f'{counted(used[key], "annotation")} with the {noun}_id {key!r}'
        if (meant := spelt.get(str(key).strip())) is not None:
            findings.add('wrong-id', Entry(source, f"{words}, but the {noun}'s id is {meant!r}"))
        elif is_shifted:
            ranges = f'use {min(used)} to {max(used)}, and the categories are {min(known)} to'
            findings.add(
                'wrong-id', Entry(source, f'{words}: the annotations {ranges} {max(known)}')
            )
        else:
            findings.add('orphan', Entry(source, f'{words}, which no {noun} has'))


def _are_off_by_one(used: Counter[Any], known: Mapping[Any, Any]) -> bool:
    return all(type(key) is int for key in (*used, *known)) and any(
        {key + step for key in used} == set(known) for step in (1, -1)
    )
