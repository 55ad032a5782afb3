"""What the processes of one run pass on to each other, beside their checkpoints."""

from __future__ import annotations

import json
import os
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Sequence

from mmoom.resume.step_marker import Death
from mmoom.utils.files import written_whole

NAME = 'mmoom_resume.json'
VERSION = 1
_MOST_CHECKPOINTS = 20
_PICKLE = b'\x80\x02'  # how torch's format from before 1.6 begins


@dataclass
class RunRecord:
    """docs/events.md describes the fields."""

    launchers: list[str] = field(default_factory=list)
    run_in_script: int = 0
    log_folder: str = ''
    earlier_runs_file: str = ''
    checkpoints: list[str] = field(default_factory=list)
    lack_state: list[str] = field(default_factory=list)
    died_at: int = 0
    deaths: int = 0
    crashes: int = 0
    left_out: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def read(cls, work_dir: str) -> RunRecord | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            fields = json.loads((Path(work_dir) / NAME).read_text(encoding='utf-8'))
            if fields['version'] == VERSION:
                return cls(**{name: fields[name] for name in asdict(cls())})
        return None

    def write(self, work_dir: str) -> None:
        with written_whole(Path(work_dir) / NAME, may_copy=True) as path:
            path.write_text(json.dumps(dict(version=VERSION, **asdict(self))), encoding='utf-8')

    def note_checkpoint(self, path: str, has_state: bool) -> None:
        others = [one for one in self.checkpoints if one != path]
        self.checkpoints = [*others, path][-_MOST_CHECKPOINTS:]
        self.lack_state = [one for one in others if one in self.lack_state] + [path] * (
            not has_state
        )

    def note_deaths(self, by_rank: Sequence[Death | None]) -> None:
        """Leave their batch out, once it is shown to be the cause.

        Two crashes show it. A kill from outside may be chance, or a leak that ends at the same
        place each time. So it takes three, since the run is saved just before the second.
        """
        deaths = {rank: death for rank, death in enumerate(by_rank) if death is not None}
        crashed = [rank for rank, death in deaths.items() if death.crash]
        if not (ranks := crashed or list(deaths)):
            return
        iteration = deaths[ranks[0]].iteration
        if iteration != self.died_at:
            self.died_at, self.deaths, self.crashes = iteration, 0, 0
        self.deaths, self.crashes = self.deaths + 1, self.crashes + bool(crashed)
        if self.crashes >= 2 or self.deaths >= 3:
            earlier = self.left_out.get(str(iteration), ())
            self.left_out[str(iteration)] = sorted({*ranks, *earlier})


def identity_of(path: str | None) -> str:
    """It changes when the file is written again."""
    with suppress(OSError):
        return f'{path} {os.stat(path).st_mtime_ns}' if path else ''
    return path or ''


def damage_of(checkpoint: str) -> str | None:
    """torch's format is a zip file with checksums, which torch itself doesn't compare."""
    if '://' in checkpoint:
        return None
    try:
        with open(checkpoint, 'rb') as file:
            if file.read(len(_PICKLE)) == _PICKLE:
                return None
            with zipfile.ZipFile(file) as archive:
                has_checksums = any(member.CRC for member in archive.infolist())
                return 'is damaged' if has_checksums and archive.testzip() else None
    except FileNotFoundError:
        return 'is missing'
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
        return 'is cut short or damaged'
    except OSError:  # torch's own error will say why it can't be read
        return None
