"""What a saved step needs from its Runner."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mmengine.runner import Runner

from mmoom.replay.model_copy import text_of


class Scene:
    def __init__(self, runner: Runner) -> None:
        self.folder = Path(runner.log_dir) / 'mmoom' / 'replay'
        self._runner = runner

    def config(self) -> str:
        """Empty for a Runner that was built without one."""
        return self._runner.cfg.pretty_text if 'model' in self._runner.cfg else ''

    def describe(self, work: Any) -> dict[str, Any]:
        info = self._runner.message_hub.runtime_info
        return dict(
            batch=work.batch.data,
            metainfo=work.batch.metainfo,
            model_config=text_of(self._runner.cfg.get('model')) if self.config() else None,
            # Some losses ask the message hub for the epoch.
            progress={key: value for key, value in info.items() if type(value) is int},
        )
