"""Tell from a log which hooks or callback its run has, or can have, and advise only what fits."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Collection, Iterator

from mmoom.diagnose.findings import Finding
from mmoom.diagnose.remedies import FIND_THE_NAN, STOP_DIVERGING, USE_LESS
from mmoom.diagnose.text import Pattern, Window, loose

_STEP_HOOKS = ('NaNSkipHook', 'DivergenceHook', 'AutoBatchHook')
_HOOKS = (*_STEP_HOOKS, 'MemoryLeakHook', 'ResumeHook')
# In a config or --cfg-options, or after its priority in MMEngine's table of hooks. mmoom's own
# advice has the config's form too, after "Add".
_BEFORE_A_HOOK_IN_USE = re.compile(
    r"""(?:(?<!adddict\()type['"]?[=:]['"]?(?:mmoom\.)?|\((?:[a-z_]*(?:low|high|normal)(?:est)?|\d+)\))$"""
)
_NAMES = {
    hook: Pattern(re.compile(loose(hook)), (hook.lower().encode(),))
    for hook in (*_HOOKS, 'GuardHook')
}
# A traceback through one of these files, or such a code, shows that the hook ran.
_POLICIES = {
    b'mmoom/nonfinite/policy.py': 'NaNSkipHook',
    b'mmoom/divergence/policy.py': 'DivergenceHook',
    b'mmoom/oom/policy.py': 'AutoBatchHook',
    b'mmoom/oom/evaluation.py': 'AutoBatchHook',
    b'mmoom/oom/metrics.py': 'AutoBatchHook',
    b'mmengine/resume/supervisor.py': 'ResumeHook',
    b'[resume/': 'ResumeHook',
}
# What a set-up can't use, and the signs of it in a config or a traceback. These follow
# integrations/mmengine/unsupported.py.
_REFUSALS = {
    (*_HOOKS, 'mmoom fit'): (
        *(b'fsdpstrategy', b'deepspeedstrategy', b'colossalaistrategy', b'_strategy/fsdp.py'),
        *(b'_strategy/deepspeed.py', b'_strategy/colossalai.py'),
    ),
    (*_STEP_HOOKS, 'ResumeHook', 'mmoom fit'): (
        *(b'fullysharded', b'distributed/fsdp/', b'deepspeed/runtime/', b'deepspeedoptimwrapper'),
        *(b'colossalai/', b'apexoptimwrapper', b'apex_optimizer_wrapper.py'),
    ),
    ('mmoom fit',): (
        *(b'flexiblerunner', b'flexible_runner.py', b'mmengine/_strategy/'),
        *(b'optimwrapperdict', b'optimizer_wrapper_dict.py', b'multioptimwrapperconstructor'),
        *(b'mmseparatedistributed', b'seperate_distributed.py', b'base_gan.py'),
    ),
    # Other trainers, which take neither MMEngine's hooks nor its configs.
    (*_HOOKS, 'mmoom fit', 'mmoom check'): (
        *(b'mmcv/runner/', b'lightning/trainer/', b'lightning/pytorch/', b'detectron2/engine/'),
        *(b'lightning/loops/', b'transformers/trainer.py', b'ultralytics/engine/'),
    ),
}
# Frames of the step that each library's callback guards. White space is left out.
_TRAINING_STEPS = {
    'mmoom.lightning.GuardCallback': (b'loops/optimization/automatic.py', b'lightning'),
    'mmoom.transformers.GuardCallback': (b'transformers/trainer.py', b'intraining_step'),
}
_NO_CALLBACK = (
    *(b'mmoom/integrations/', b'deepspeed/runtime/', b'fully_sharded_data_parallel.py'),
    b'loops/optimization/manual.py',
)
_IN_PLACE_OF_A_HOOK = {
    USE_LESS[0]: '(): it recomputes or offloads activations, and the result stays the same.',
    FIND_THE_NAN[0]: '(): it skips the batch, and names the first layer at fault.',
    STOP_DIVERGING[0]: '(divergence=True), and resume from a checkpoint from before the loss rose.',
}


def hooks_in(window: Window) -> Iterator[str]:
    for hook, pattern in _NAMES.items():
        for match in window.find(pattern):
            before = window.text[max(0, match.start() - 60) : match.start()]
            if _BEFORE_A_HOOK_IN_USE.search(re.sub(r'[\s\\]', '', before).lower()):
                yield from _HOOKS if hook == 'GuardHook' else [hook]
    if window.has(b'mmoom'):
        yield from (hook for file, hook in _POLICIES.items() if _has_path(window, file))


def refusals_in(window: Window) -> Iterator[str]:
    for refused, signs in _REFUSALS.items():
        if any(_has_path(window, sign) for sign in signs):
            yield from refused


def callbacks_in(window: Window) -> Iterator[str]:
    """The callback of the trainer whose step failed. '' if it is in use already, or of no use."""
    if any(_has_path(window, sign) for sign in _NO_CALLBACK):
        yield ''
    for callback, signs in _TRAINING_STEPS.items():
        if all(_has_path(window, sign) for sign in signs):
            yield callback


def with_callback(callbacks: Collection[str], finding: Finding) -> Finding:
    if len(callbacks) != 1 or '' in callbacks:
        return finding
    start = f"To the Trainer's callbacks, add {min(callbacks)}"
    steps = {step: start + rest for step, rest in _IN_PLACE_OF_A_HOOK.items()}
    return replace(finding, advice=tuple(steps.get(step, step) for step in finding.advice))


def _has_path(window: Window, path: bytes) -> bool:
    return window.has(path) or (window.has(b'\\') and window.has(path.replace(b'/', b'\\')))


def for_a_user_of(hooks: Collection[str], finding: Finding) -> Finding:
    if 'DivergenceHook' in hooks:  # it does NaNSkipHook's work too
        hooks = {*hooks, 'NaNSkipHook'}
    advice = (step for step in finding.advice if not any(hook in step for hook in hooks))
    return replace(finding, advice=tuple(advice))
