"""Show a run's counters, faults and bad samples in TensorBoard, W&B and MLflow."""

from __future__ import annotations

import html
import io
import logging
import re
import threading
import weakref
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, NamedTuple

import numpy as np
import torch
from mmengine.runner import Runner
from PIL import Image

from mmoom.batch.samples import Sample
from mmoom.data.pictures import NoPicture, draw_thumbnail
from mmoom.divergence.policy import DivergenceOptions
from mmoom.events.journal import Journal
from mmoom.events.types import Event, type_of, with_code
from mmoom.guarded_run import GuardedRun, Options, skip_options
from mmoom.integrations.mmengine.private import vis_backends
from mmoom.oom.policy import OOMOptions
from mmoom.rollback.forward_state import RandomState
from mmoom.utils.patching import patched_method

_FAULTS = 'mmoom/faults'
_MOST_OF_A_TYPE, _MOST_LETTERS = 20, 2000
_MOST_PICTURES, _MOST_PICTURES_OF_A_FAULT = 20, 4


def logging_our_scalars(runner: Runner, run: GuardedRun, options: Options) -> ContextManager[None]:
    """Tools read a record of ours as a step of its own, so our values join the logger's.

    The message hub is not used, because it would put each of them on every log line.
    """
    processor = runner.log_processor
    get_log = processor.get_log_after_iter
    prefix = 'train/' * getattr(processor, 'log_with_hierarchy', False)
    zeros = {prefix + name: 0 for name in _counter_names(options)}

    def get_longer_log(runner: Runner, batch_idx: int, mode: str) -> Any:
        scalars, line = get_log(runner, batch_idx, mode)
        if mode == 'train':
            scalars.update({name: zero for name, zero in zeros.items() if name not in scalars})
            # MLflow keeps a file for each name, so `memory/...` would clash with `memory`.
            sizes = run.leaks.reading.items() if run.leaks else ()
            scalars.update({f'mmoom/memory/{name}': size / 2**20 for name, size in sizes})
        return scalars, line

    return patched_method(processor, 'get_log_after_iter', get_longer_log)


def _counter_names(options: Options) -> Iterator[str]:
    if skip_options(options):
        yield from ('skipped_batches', 'bad_samples')
    if DivergenceOptions in options:
        yield from ('skipped_spikes', 'rewinds')
    if OOMOptions in options:
        yield from ('recomputed_batches', 'offloaded_batches', 'split_batches', 'skipped_samples')


class _Fault(NamedTuple):
    """`texts` are those of all faults so far, this one last. `pictures` are by their names."""

    step: int
    texts: list[str]
    pictures: dict[str, np.ndarray]


class Dashboards:
    """For rank 0, the only one whose backends are in use."""

    def __init__(self, runner: Runner, journal: Journal) -> None:
        # The journal holds this object, and must not keep its runner alive.
        self._runner, self._journal = weakref.proxy(runner), journal
        self._backends = {
            backend: _SENDERS[kind.__name__]
            for backend in vis_backends(runner)
            for kind in type(backend).__mro__
            if kind.__name__ in _SENDERS
        }
        self._texts: list[str] = []
        self._counts: Counter[str] = Counter()
        self._tried_files: set[str] = set()
        self._pictures = 0

    def show(self, event: Event, level: int) -> None:
        code = type_of(event).code
        if level < logging.WARNING or not self._backends or self._counts[code] >= _MOST_OF_A_TYPE:
            return
        self._counts[code] += 1
        is_training = event['phase'] == 'train'
        place = 'Iteration' if is_training else f'{event["phase"].capitalize()} batch'
        text = f'{place} {event["iter"]}: {with_code(event["message"][:_MOST_LETTERS], event)}'
        if self._counts[code] == _MOST_OF_A_TYPE:
            text += '\nLater faults of this type are only in the log.'
        self._texts.append(text.encode(errors='replace').decode())
        fault = _Fault(event['iter'] if is_training else self._runner.iter, self._texts, {})
        with self._journal.optional("draw a fault's samples"):
            fault.pictures.update(self._pictures_of(event))
        with _keeping_rng_state():
            for backend in list(self._backends):
                # One that fails gets no more, since each try may wait for a server.
                send = self._backends.pop(backend)
                with self._journal.optional(f'show a fault in {type(backend).__name__}'):
                    send(backend.experiment, fault)
                    self._backends[backend] = send

    def _pictures_of(self, event: Event) -> Iterator[tuple[str, np.ndarray]]:
        samples = [Sample(**fields) for fields in event.get('samples', ())]
        for sample in ([one for one in samples if one.flaws] or samples)[
            :_MOST_PICTURES_OF_A_FAULT
        ]:
            if sample.file in self._tried_files or self._pictures >= _MOST_PICTURES:
                continue
            self._tried_files.add(sample.file)
            with suppress(NoPicture):
                jpeg = draw_thumbnail(sample, Path(self._runner.work_dir))
                self._pictures += 1
                name = re.sub(r'[^\w-]', '_', Path(sample.file).stem, flags=re.ASCII)[-60:]
                pixels = np.array(Image.open(io.BytesIO(jpeg)))
                yield f'mmoom/samples/{self._pictures:02}_{name}', pixels


def _keeping_rng_state() -> ContextManager[None]:
    """A client may draw numbers to delay a retry. Only the training thread may set them back."""
    is_training_thread = threading.current_thread() is threading.main_thread()
    return RandomState(torch.device('cpu')).revisited() if is_training_thread else nullcontext()


def _to_tensorboard(writer: Any, fault: _Fault) -> None:
    # It reads Markdown, and shows only 10 texts of one name.
    text = ''.join(f'    {line}\n' for line in fault.texts[-1].splitlines())
    writer.add_text(f'{_FAULTS}/{len(fault.texts):03}', text, fault.step)
    for name, pixels in fault.pictures.items():
        writer.add_image(name, pixels, fault.step, dataformats='HWC')
    writer.flush()  # the process may be about to end


def _to_wandb(wandb: Any, fault: _Fault) -> None:
    page = '<pre style="white-space: pre-wrap">{}</pre>'.format(
        html.escape('\n\n'.join(fault.texts))
    )
    caption = fault.texts[-1][:300]
    values = {name: wandb.Image(pixels, caption=caption) for name, pixels in fault.pictures.items()}
    # A commit would be a step of its own, so these join the logger's next.
    wandb.log({_FAULTS: wandb.Html(page), **values}, commit=False)


def _to_mlflow(mlflow: Any, fault: _Fault) -> None:
    mlflow.log_text('\n\n'.join(fault.texts), f'{_FAULTS}.txt')
    for name, pixels in fault.pictures.items():
        mlflow.log_image(pixels, f'{name}.png')


_SENDERS: dict[str, Callable[[Any, _Fault], None]] = dict(
    TensorboardVisBackend=_to_tensorboard, WandbVisBackend=_to_wandb, MLflowVisBackend=_to_mlflow
)
