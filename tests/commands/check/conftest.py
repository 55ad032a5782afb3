import json
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Answer:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def found(self, fault):
        """Each kind's file names."""
        return {
            one['kind']: [Path(entry['file']).name for entry in one['files']]
            for one in self.json['findings']
            if one['fault'] == fault
        }

    @property
    def faults(self):
        assert self.status == bool(self.found(True)), self.err
        return self.found(True)

    @property
    def notes(self):
        return self.found(False)

    @property
    def kinds(self):
        """Of faults and notes, without the rankings."""
        return {*self.faults, *self.notes} - {'largest', 'most-crowded'}

    def details(self, kind):
        (one,) = [one for one in self.json['findings'] if one['kind'] == kind]
        return [entry['detail'] for entry in one['files']]


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """Run `mmoom check` in tmp_path, on a config with this training set and these settings."""
    # Imported late: pytest may load this file before the simulated device is installed.
    from mmengine.registry import DefaultScope

    from mmoom.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(DefaultScope, '_instance_dict', type(DefaultScope._instance_dict)())

    def run(dataset, flags=('--json',), classes=3, **settings):
        settings = {
            'model': dict(type='Any', head=dict(type='Head', num_classes=classes)),
            'train_dataloader': dict(batch_size=1, dataset=dataset),
            **settings,
        }
        Path('config.py').write_text(''.join(f'{k} = {v!r}\n' for k, v in settings.items()))
        capsys.readouterr()
        return Answer(main(['check', 'config.py', *flags]), *capsys.readouterr())

    return run
