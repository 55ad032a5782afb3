"""Resume from a checkpoint that was saved under MMSeparateDistributedDataParallel.

mmengine saves `generator.module.weight`, looks for `generator.weight`, and goes on without it.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from typing import Any

from mmengine.runner import Runner

from mmoom.integrations.mmengine.model_state import unwrapped
from mmoom.integrations.mmengine.private import resume_request
from mmoom.integrations.mmengine.runner import journal_of
from mmoom.utils.text import listed


def correct_names(runner: Runner, checkpoint: dict[str, Any]) -> None:
    """Call it in `after_load_checkpoint`, which comes before the model gets the weights."""
    weights = checkpoint.get('state_dict')
    if not weights or not resume_request(runner).is_made:
        return
    children = unwrapped(runner.model).named_children()
    if not (parts := [name for name, part in children if _was_wrapped(name, part, weights)]):
        return
    wrapper = re.compile(rf'^(?:module\.)?({"|".join(map(re.escape, parts))})\.module\b')
    renamed: Any = OrderedDict((wrapper.sub(r'\1', key), one) for key, one in weights.items())
    versions = getattr(weights, '_metadata', {})
    renamed._metadata = {wrapper.sub(r'\1', key): one for key, one in versions.items()}
    checkpoint['state_dict'] = renamed
    journal_of(runner, 'val').say(
        f"the checkpoint has the weights of {listed(parts)} under their DDP wrappers' names, "
        'where mmengine would miss them. They are loaded under their own.'
    )


def _was_wrapped(name: str, part: Any, weights: dict[str, Any]) -> bool:
    """A part may have a `module` of its own, as an EMA does."""
    starts = (f'{name}.module.', f'module.{name}.module.')
    inner = [key.partition(starts[0])[2] for key in weights if key.startswith(starts)]
    return bool(inner) and inner[0] in unwrapped(part).state_dict()
