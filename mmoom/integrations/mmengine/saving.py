"""Save and load a Runner's checkpoints in little memory, and never lose the previous one."""

from __future__ import annotations

import errno
import functools
import gc
import os
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator

import mmengine.runner.runner as runner_module
import torch
from mmengine.fileio import LocalBackend
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner
from torch import Tensor

from mmoom.errors import TrainingStopped
from mmoom.integrations.mmengine.checkpoint import is_rescue_name
from mmoom.integrations.mmengine.runner import journal_of
from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.memory.cuda import release_cached_memory
from mmoom.utils.patching import patched

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_TO_SAVE = (
    'The earlier checkpoints are whole. Free some memory, or give CheckpointHook '
    'save_optimizer=False.'
)


class Saving:
    """`has_unsaved_steps` is set by the caller, and cleared by any checkpoint.

    `remove_spare` frees the disk space of a checkpoint that only mmoom wanted.
    """

    def __init__(self, runner: Runner) -> None:
        self.has_unsaved_steps = False
        self.remove_spare: Callable[[], None] = lambda: None
        self._runner = runner
        self._outdated: dict[str, Callable[[str], None]] = {}
        self._has_warned = False
        self._patches = ExitStack()
        for name, around in (('save_checkpoint', self._save), ('resume', self._resume)):
            self._wrap(runner, name, around)
        self._wrap(runner, 'load_or_resume', self._load)

    def keep_old_checkpoints(self) -> None:
        """CheckpointHook deletes an old one before it writes the new one. That must wait."""
        for hook in self._runner.hooks:
            backend = getattr(hook, 'file_backend', None)
            if isinstance(hook, CheckpointHook) and isinstance(backend, LocalBackend):
                self._patches.enter_context(patched(hook, 'file_backend', own := LocalBackend()))
                self._wrap(own, 'remove', self._remove_later)

    def remove_old_checkpoints(self) -> None:
        while self._outdated:
            path, remove = self._outdated.popitem()
            with suppress(FileNotFoundError):
                remove(path)

    def close(self) -> None:
        self._patches.close()

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        wrapper = functools.partial(around, getattr(owner, name))
        self._patches.enter_context(patched(owner, name, wrapper))

    def _remove_later(self, remove: Callable[[str], None], path: str) -> None:
        self._outdated[os.path.abspath(path)] = remove

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        write = functools.partial(self._write, runner_module.save_checkpoint)
        with patched(runner_module, 'save_checkpoint', write), self._gathering_once():
            if _runs_out(lambda: save(*args, **kwargs)):
                # torch.save then takes one tensor at a time to the host.
                with patched(Tensor, 'cpu', lambda tensor, *_, **__: tensor):
                    if cause := _runs_out(lambda: save(*args, **kwargs)):
                        if any(map(is_rescue_name, args)):  # the run can go on without ours
                            raise MemoryError(cause)
                        raise self._stop('saving a checkpoint', _TO_SAVE, cause)
                self._record(
                    'Memory ran out while saving a checkpoint, so it was written one tensor at a '
                    "time. To load it without a GPU, give torch.load map_location='cpu'."
                )
        self.has_unsaved_steps = False
        self.remove_old_checkpoints()

    def _gathering_once(self) -> ContextManager[None]:
        """A sharded optimizer's `state_dict` is a collective, which the others won't repeat."""
        wrapper = self._runner.optim_wrapper
        if not hasattr(getattr(wrapper, 'optimizer', None), 'consolidate_state_dict'):
            return nullcontext()
        return patched(wrapper, 'state_dict', functools.lru_cache(wrapper.state_dict))

    def _write(self, stock: Callable[..., None], checkpoint: Any, name: str, **how: Any) -> None:
        """mmengine builds the file in memory, and writes it over the last one of that name."""
        if '://' in name or any(how.values()) or not self._replace(checkpoint, name):
            stock(checkpoint, name, **how)
        self._outdated.pop(os.path.abspath(name), None)

    def _replace(self, checkpoint: Any, name: str) -> bool:
        """False if the file has to be written in place, as mmengine does it."""
        path = Path(os.path.realpath(name))
        partial = path.with_name(f'{path.name}.partial')
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open('wb') as file:
                torch.save(checkpoint, file)
            with suppress(OSError):  # some cloud mounts can't rename
                partial.replace(path)
                return True
        except Exception as error:
            if not any(getattr(one, 'errno', None) in _DISK_FULL for one in _chain(error)):
                raise
            # A run that fits its disk without mmoom must fit with it.
            self.remove_old_checkpoints()
            self.remove_spare()
        finally:
            partial.unlink(missing_ok=True)
        return False

    def _resume(
        self, resume: Callable[..., None], filename: str, *args: Any, **kwargs: Any
    ) -> None:
        """mmengine loads the whole file onto the GPU, beside the model that is there."""
        if _runs_out(lambda: resume(filename, *args, **kwargs)):
            resume(filename, *args[:2], **dict(kwargs, map_location='cpu'))
            self._record(f'Memory ran out while resuming, so {filename} was loaded on the host.')

    def _load(self, load: Callable[[], None]) -> None:
        if cause := _runs_out(load):
            advice = (
                'The file is unchanged. Each process reads all of it, so ask for more memory, or '
                'start fewer processes on this machine.'
            )
            raise self._stop('loading the checkpoint', advice, cause)

    def _record(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            journal_of(self._runner).record('checkpoint', 'retry', message)

    def _stop(self, doing: str, advice: str, cause: str) -> Exception:
        message = f'Memory ran out while {doing} ({cause}). {advice}'
        return journal_of(self._runner).stop('checkpoint', message, error=cause)


def _runs_out(action: Callable[[], None]) -> str | None:
    """The text of the failed allocation, if there was one. torch's zip writer hides it."""
    try:
        action()
        return None
    except TrainingStopped:
        raise
    except Exception as error:
        causes = [repr(one)[:300] for one in _chain(error) if is_out_of_memory(one)]
        if not causes:
            raise
    gc.collect()
    release_cached_memory()
    return causes[0]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__
