"""Tell from a log which of mmoom's hooks its run has, so that none is suggested again."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Collection, Iterator

from mmoom.diagnose.findings import Finding
from mmoom.diagnose.text import Pattern, Window, loose

_HOOKS = ('NaNSkipHook', 'DivergenceHook', 'AutoBatchHook', 'MemoryLeakHook')
# In a config or --cfg-options, or after its priority in MMEngine's table of hooks. mmoom's own
# advice has the config's form too, after "Add".
_BEFORE_A_HOOK_IN_USE = re.compile(
    r"""(?:(?<!adddict\()type['"]?[=:]['"]?(?:mmoom\.)?|\((?:[a-z_]*(?:low|high|normal)(?:est)?|\d+)\))$"""
)
_NAMES = {hook: Pattern(re.compile(loose(hook)), (hook.lower().encode(),)) for hook in _HOOKS}
# A traceback through one of these files shows that the hook ran.
_POLICIES = {
    b'mmoom/nonfinite/policy.py': 'NaNSkipHook',
    b'mmoom/divergence/policy.py': 'DivergenceHook',
    b'mmoom/oom/policy.py': 'AutoBatchHook',
    b'mmoom/oom/evaluation.py': 'AutoBatchHook',
    b'mmoom/oom/metrics.py': 'AutoBatchHook',
}


def hooks_in(window: Window) -> Iterator[str]:
    for hook, pattern in _NAMES.items():
        for match in window.find(pattern):
            before = window.text[max(0, match.start() - 60) : match.start()]
            if _BEFORE_A_HOOK_IN_USE.search(re.sub(r'[\s\\]', '', before).lower()):
                yield hook
    if window.has(b'mmoom'):
        for file, hook in _POLICIES.items():
            if window.has(file) or window.has(file.replace(b'/', b'\\')):
                yield hook


def for_a_user_of(hooks: Collection[str], finding: Finding) -> Finding:
    if 'DivergenceHook' in hooks:  # it does NaNSkipHook's work too
        hooks = {*hooks, 'NaNSkipHook'}
    advice = (step for step in finding.advice if not any(hook in step for hook in hooks))
    return replace(finding, advice=tuple(advice))
