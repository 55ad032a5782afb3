"""Save and load a Runner's checkpoints in little memory, and never lose the previous one."""

from __future__ import annotations

import errno
import functools
import gc
import io
import os
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Callable, ContextManager, Iterator

import mmengine.hooks.checkpoint_hook as hook_module
import mmengine.runner.checkpoint as checkpoint_module
import mmengine.runner.runner as runner_module
from mmengine.fileio import FileClient, LocalBackend, get_file_backend
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner
from torch import Tensor

from mmoom.errors import TrainingStopped
from mmoom.integrations.mmengine.checkpoint import is_rescue_name
from mmoom.integrations.mmengine.checkpoint_files import Pointer, write_checkpoint
from mmoom.integrations.mmengine.flexible_runner import is_flexible
from mmoom.integrations.mmengine.private import SAVE_BEST, SAVE_REGULAR
from mmoom.integrations.mmengine.runner import journal_of
from mmoom.integrations.mmengine.safe_loading import accept_own_checkpoints, noting_as_own
from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.memory.cuda import release_cached_memory
from mmoom.utils.patching import Interception, patched, wrapped_method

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
        self._pointer = Pointer(runner.work_dir)
        self._outdated: dict[str, Callable[[], None]] = {}
        self._is_saving_best = self._has_warned = False
        self._patches = ExitStack()
        for name, around in (('save_checkpoint', self._save), ('resume', self._resume)):
            self._patches.enter_context(wrapped_method(runner, name, around))
        for hook in runner.hooks:
            for name in (SAVE_REGULAR, SAVE_BEST) if isinstance(hook, CheckpointHook) else ():
                rotate = functools.partial(self._rotate, hook, name == SAVE_BEST)
                self._patches.enter_context(wrapped_method(hook, name, rotate))
        accept_own_checkpoints(runner, self._patches)
        Interception().arm(runner, 'load_or_resume', self._load)

    def close(self) -> None:
        self._patches.close()

    def _rotate(
        self, hook: Any, is_best: bool, save: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """CheckpointHook deletes old files first, and empties `last_checkpoint` to write it."""
        if not hasattr(hook, 'file_backend'):  # it is set when training starts
            save(*args, **kwargs)
            return
        later = functools.partial(self._remove_later, hook.file_backend.remove)
        self._outdated = {}
        with ExitStack() as stack:
            stack.enter_context(patched(self, '_is_saving_best', is_best))
            stack.enter_context(patched(hook.file_backend, 'remove', later))
            stack.enter_context(patched(hook_module, 'open', self._open))
            save(*args, **kwargs)
        self._remove_outdated()

    def _open(self, path: str, mode: str = 'r', *args: Any, **kwargs: Any) -> Any:
        is_pointer = mode == 'w' and os.path.abspath(path) == os.path.abspath(self._pointer.path)
        return self._new_pointer() if is_pointer else open(path, mode, *args, **kwargs)

    @contextmanager
    def _new_pointer(self) -> Iterator[io.StringIO]:
        yield (text := io.StringIO())
        self._making_room(lambda: self._pointer.write(text.getvalue()), str(self._pointer.path))

    def _remove_later(self, remove: Callable[[str], None], path: str) -> None:
        self._outdated[os.path.abspath(path)] = functools.partial(remove, path)

    def _remove_outdated(self) -> None:
        for path in [one for one in self._outdated if not self._pointer.names(one)]:
            with suppress(FileNotFoundError):
                self._outdated.pop(path)()

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        module = checkpoint_module if is_flexible(self._runner) else runner_module
        write = functools.partial(self._write, module.save_checkpoint)
        with patched(module, 'save_checkpoint', write), self._gathering_once():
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

    def _gathering_once(self) -> ContextManager[None]:
        """A sharded optimizer's `state_dict` is a collective, which the others won't repeat."""
        wrapper = self._runner.optim_wrapper
        if not hasattr(getattr(wrapper, 'optimizer', None), 'consolidate_state_dict'):
            return nullcontext()
        return patched(wrapper, 'state_dict', functools.lru_cache(wrapper.state_dict))

    def _write(self, stock: Callable[..., None], checkpoint: Any, name: str, **how: Any) -> None:
        """mmengine builds the file in memory, and writes it over the last one of that name."""

        def write() -> None:
            with noting_as_own(self._runner) as observe:
                write_checkpoint(checkpoint, name, self._pointer, observe)

        self._outdated.pop(os.path.abspath(name), None)
        if not _is_local(name, **how):
            stock(checkpoint, name, **how)
        elif is_rescue_name(name):  # the run can go on without ours
            write()
        else:
            self._making_room(write, name)

    def _making_room(self, write: Callable[[], None], name: str) -> None:
        """Another job may take the room that is freed, so the last and the best checkpoint stay."""
        if not _fills_disk(write):
            return
        if not self._is_saving_best:
            self._remove_outdated()
        self.remove_spare()
        if error := _fills_disk(write):
            last = self._pointer.read()
            message = (
                f'The disk has no room for {name} ({error}). Free some space, or give '
                'CheckpointHook an out_dir on another disk. A checkpoint is deleted only when the '
                f'next is whole.{f" --resume goes on from {last}." * bool(last)}'
            )
            raise journal_of(self._runner).stop('checkpoint', message, error=str(error)) from error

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


def _is_local(name: str, file_client_args: Any = None, backend_args: Any = None) -> bool:
    if '://' in name:
        return False
    if file_client_args is not None:
        return FileClient.infer_client(file_client_args, name).name == 'HardDiskBackend'
    return type(get_file_backend(name, backend_args=backend_args)) is LocalBackend


def _fills_disk(write: Callable[[], None]) -> BaseException | None:
    try:
        write()
    except Exception as error:
        for cause in _chain(error):
            if getattr(cause, 'errno', None) in _DISK_FULL:
                return cause
        raise
    return None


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
