"""A sample's picture on a page."""

from __future__ import annotations

from pathlib import Path
from xml.etree.ElementTree import Element

from mmoom.commands.report.markup import data_url, tag
from mmoom.commands.report.runs import Sample
from mmoom.data.pictures import NoPicture, draw_thumbnail


def picture_of(sample: Sample, run_folder: Path) -> Element:
    """The thumbnail, or the reason why there is none."""
    try:
        return tag('img', src=data_url('jpeg', draw_thumbnail(sample, run_folder)), alt=sample.file)
    except NoPicture as reason:
        return tag('div', str(reason), css='absent')
