"""HTML in the report's style. It is built as an element tree, so that all text is escaped."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Iterable
from xml.etree.ElementTree import Element, tostring

_MAX_TEXT = 4000
_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def document(title: str, parts: Iterable[Element]) -> bytes:
    style = Element('style')
    style.text = Path(__file__).with_name('page.css').read_text(encoding='utf-8')
    head = tag(
        'head',
        tag('meta', charset='utf-8'),
        Element('meta', {'http-equiv': 'Content-Security-Policy', 'content': _SECURITY_POLICY}),
        tag('meta', name='viewport', content='width=device-width, initial-scale=1'),
        tag('title', title),
        style,
    )
    body = tag('body', tag('main', tag('h1', title), *parts))
    page = tostring(tag('html', head, body, lang='en'), 'unicode', method='html')
    # A file name that wasn't valid UTF-8 holds lone surrogates.
    return f'<!doctype html>\n{page}\n'.encode(errors='replace')


def write_page(page: bytes, output: Path, name: str) -> Path:
    """`name` is the file's, if `output` is a folder."""
    try:
        output = output / name if output.is_dir() else output
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(page)
    except OSError as error:
        raise OSError(f"{output} can't be written: {error}. Give another --output.") from error
    return output


def note(text: str) -> Element:
    return tag('p', text, css='quiet')


def data_url(image_type: str, content: bytes) -> str:
    return f'data:image/{image_type};base64,{base64.b64encode(content).decode()}'


def tag(kind: str, *children: Element | str, css: str = '', **attributes: str) -> Element:
    element = Element(kind, {'class': css} if css else {}, **attributes)
    for child in children:
        if not isinstance(child, str):
            element.append(child)
            continue
        text = child if len(child) <= _MAX_TEXT else f'{child[:_MAX_TEXT]}...'
        if len(element):
            element[-1].tail = (element[-1].tail or '') + text
        else:
            element.text = (element.text or '') + text
    return element
