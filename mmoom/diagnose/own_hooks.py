"""Tell from a log which hooks its run has, or can't have, so that those aren't advised."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Collection, Iterator

from mmoom.diagnose.findings import Finding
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
        *(b'transformers/trainer.py', b'ultralytics/engine/'),
    ),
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


def _has_path(window: Window, path: bytes) -> bool:
    return window.has(path) or (window.has(b'\\') and window.has(path.replace(b'/', b'\\')))


def for_a_user_of(hooks: Collection[str], finding: Finding) -> Finding:
    if 'DivergenceHook' in hooks:  # it does NaNSkipHook's work too
        hooks = {*hooks, 'NaNSkipHook'}
    advice = (step for step in finding.advice if not any(hook in step for hook in hooks))
    return replace(finding, advice=tuple(advice))
