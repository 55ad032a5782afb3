"""The direction of imports, as the map in CONTRIBUTING.md gives it."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / 'mmoom'
ENTRY_POINTS = {'__init__', '__main__'}


def rows_of_the_map():
    text = (ROOT / 'CONTRIBUTING.md').read_text().split('## The map')[1].split('\n## ')[0]
    cells = re.findall(r'^\| (`.*?) \|', text, re.MULTILINE)
    return [re.findall(r'`(\w+)(?:/|\.py)`', cell) for cell in cells]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f'{path} has a relative import'
            yield from (f'{node.module}.{alias.name}' for alias in node.names)


def part_of(path):
    return Path(path.relative_to(PACKAGE).parts[0]).stem


def test_the_map_has_every_folder_and_module_once():
    parts = {part_of(path) for path in PACKAGE.rglob('*.py')} - ENTRY_POINTS
    assert sorted(name for row in rows_of_the_map() for name in row) == sorted(parts)


def test_each_part_imports_only_from_rows_below_it():
    row_of = {name: index for index, row in enumerate(rows_of_the_map()) for name in row}
    upward = [
        f'{path.relative_to(ROOT)} imports {name}'
        for path in PACKAGE.rglob('*.py')
        if (part := part_of(path)) not in ENTRY_POINTS
        for name in imports_of(path)
        if name.startswith('mmoom.') and (other := name.split('.')[1]) != part
        if row_of[other] <= row_of[part]
    ]
    assert upward == []


def test_no_module_imports_a_toolbox():
    imported = {name.split('.')[0] for path in PACKAGE.rglob('*.py') for name in imports_of(path)}
    assert {name for name in imported if name.startswith('mm')} == {'mmengine', 'mmoom'}


@pytest.mark.parametrize('folder', ['step', 'rollback', 'batch'])
def test_the_files_of_the_core_import_each_other_in_no_circle(folder):
    prefix = f'mmoom.{folder}.'
    left = {
        path.stem: {name.split('.')[2] for name in imports_of(path) if name.startswith(prefix)}
        for path in (PACKAGE / folder).glob('*.py')
    }
    while lowest := {name for name, imported in left.items() if imported.isdisjoint(left)}:
        left = {name: imported for name, imported in left.items() if name not in lowest}
    assert sorted(left) == []
