"""The processes of a Runner."""

from __future__ import annotations

from datetime import timedelta

from mmengine.runner import Runner

from mmoom.mm.refusals import refuse_other_runners
from mmoom.ranks.group import DEFAULT_TIMEOUT, current_peers
from mmoom.ranks.peers import Peers


def peers_of(runner: Runner) -> Peers:
    """Every rank must call it at the same point. Waits last as long as mmengine's own."""
    refuse_other_runners(runner)
    timeout = runner.cfg.get('env_cfg', {}).get('dist_cfg', {}).get('timeout', DEFAULT_TIMEOUT)
    return current_peers(timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout))
