"""The guarded step and the leak watch of one training run, for every framework."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, Protocol, Sequence

from torch import nn

from mmoom.data.left_out import LeftOut
from mmoom.data.policy import DataPolicy
from mmoom.distributed.peers import Peers
from mmoom.distributed.replicas import replicas_for
from mmoom.divergence.policy import DivergenceOptions, DivergencePolicy
from mmoom.divergence.rewinds import Logs
from mmoom.divergence.watch import SpikeWatch
from mmoom.events.journal import Journal
from mmoom.leaks.watch import LeakOptions, LeakWatch
from mmoom.memory.budget import budget_for
from mmoom.nonfinite.policy import NonFinitePolicy, SkipOptions
from mmoom.oom.own_memory import OwnMemoryPolicy
from mmoom.oom.policy import OOMOptions, OOMPolicy
from mmoom.replay.policy import ReplayOptions, ReplayPolicy, Surroundings
from mmoom.rollback.optimizers import SeveralOptimizers
from mmoom.step.context import RunContext
from mmoom.step.guarded_step import GuardedStep
from mmoom.step.policy import Policy
from mmoom.step.sample_search import SampleSearch
from mmoom.utils.models import device_of

Options = Mapping[type, Any]  # each turns a feature on, and is found by its type


class Checkpoints(Protocol):
    """`size` is about how much host memory a save takes."""

    size: int

    def save(self, filename: str, *, for_resume: bool = False) -> str:
        """All ranks call it together. It returns the file's path."""

    def holds_gradients(self) -> bool:
        """Is an accumulation window open, whose gradients a checkpoint would leave out?"""


@dataclass
class Trainer:
    """What a framework hands over.

    wrapped: the model in its DistributedDataParallel, if it has one.
    roots: the objects to search for a leak, by their names.
    bounded_types: their instances grow only up to a limit, which is no leak.
    averages: modules that follow the model's weights, such as its EMA.
    restart: outlives a leak, whose holder it is told. All ranks call it together.
    surroundings: without them, no step is saved for a replay.
    suits_fit: it has a config that `mmoom fit` can measure.
    """

    model: nn.Module
    wrapped: nn.Module
    optimizer: Any
    journal: Journal
    peers: Peers
    roots: Callable[[], Mapping[str, Any]]
    bounded_types: tuple[type, ...] = ()
    scaler: Any = None
    averages: Sequence[nn.Module] = ()
    checkpoints: Checkpoints | None = None
    restart: Callable[[str], None] | None = None
    surroundings: Surroundings | None = None
    logs: Logs = field(default_factory=Logs)
    last_iteration: int | None = None
    suits_fit: bool = False


class GuardedRun:
    """`step` and `leaks` are None if no option asks for them. All ranks build it together."""

    def __init__(self, trainer: Trainer, options: Options) -> None:
        self._journal, self._peers = trainer.journal, trainer.peers
        self.step = _guarded_step(trainer, options) if guards_steps(options) else None
        self.leaks = _leak_watch(trainer, options) if LeakOptions in options else None

    def before_step(self) -> None:
        """The journal's iteration must be up to date."""
        if self.leaks is not None:
            self.leaks.before_step()

    def summarise(self) -> None:
        """All ranks call it together, at the end of training."""
        if self.step is not None:
            self.step.summarise()
        self._journal.conclude(self._peers.gather(self._journal.advice))

    def summarise_alone(self) -> None:
        """After an error other ranks may be gone, so it tells what this one knows."""
        if self.step is not None:
            self.step.record_time()
        self._journal.conclude([self._journal.advice])

    def close(self) -> None:
        if self.step is not None:
            self.step.context.replicas.close()


def guards_steps(options: Options) -> bool:
    return OOMOptions in options or skip_options(options) is not None


def skip_options(options: Options) -> SkipOptions | None:
    """None if no batch is to be skipped. DivergenceHook alone skips by the default limits."""
    return options.get(SkipOptions, options.get(DivergenceOptions) and SkipOptions())


def _guarded_step(trainer: Trainer, options: Options) -> GuardedStep:
    journal, checkpoints = trainer.journal, trainer.checkpoints
    has_several = isinstance(trainer.optimizer, SeveralOptimizers)
    replicas = replicas_for(trainer.wrapped, trainer.peers, has_several)
    context = RunContext(trainer.model, trainer.optimizer, journal, replicas, trainer.scaler)
    context.averages, context.suits_fit = trainer.averages, trainer.suits_fit
    if checkpoints is not None:
        context.save = lambda: checkpoints.save(f'mmoom_iter_{journal.iteration - 1}.pth')
    oom = options.get(OOMOptions)
    budget = budget_for(context.device, oom.limit if oom else None, context.resident_tensors)
    policies = _skipping_policies(context, trainer, options)
    if oom:
        rescues = OOMPolicy(context, budget, oom.exact_only)
        policies += [rescues.spill, rescues]
    return GuardedStep(context, [*policies, OwnMemoryPolicy(context, budget)])


def _skipping_policies(context: RunContext, trainer: Trainer, options: Options) -> list[Policy]:
    if (skip := skip_options(options)) is None:
        return []
    search, divergence = SampleSearch(context), options.get(DivergenceOptions)
    watch = (
        DivergencePolicy(context, divergence, search, trainer.logs)
        if divergence
        else SpikeWatch(context)
    )
    left_out = LeftOut(context, search, skip.max_consecutive, skip.max_share)
    data = DataPolicy(context, search, left_out)
    policies = [data, NonFinitePolicy(context, skip, search, watch), watch]
    if trainer.surroundings is None:
        return policies
    replay = options.get(ReplayOptions, ReplayOptions())
    return [ReplayPolicy(context, replay, trainer.surroundings, watch.normal), *policies]


def _leak_watch(trainer: Trainer, options: Options) -> LeakWatch:
    watch = LeakWatch(
        trainer.journal,
        trainer.peers,
        device_of(trainer.model),
        trainer.roots,
        device_limit=options.get(OOMOptions, OOMOptions()).limit,
        last_iteration=trainer.last_iteration,
        stop_on_leak=options[LeakOptions].stop_on_leak,
        bounded_types=trainer.bounded_types,
        restart=trainer.restart,
    )
    if (checkpoints := trainer.checkpoints) is not None:
        watch.save_checkpoint = lambda: checkpoints.save('low_memory.pth', for_resume=True)
        watch.checkpoint_bytes = checkpoints.size
        watch.holds_gradients = checkpoints.holds_gradients
    return watch
