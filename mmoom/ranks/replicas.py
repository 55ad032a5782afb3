"""Keep the ranks' copies of a model in step while an attempt may fail on any of them."""

from __future__ import annotations

from contextlib import nullcontext
from typing import ContextManager

from mmoom.ranks.peers import Peers


class PeerFailed(BaseException):
    """Unwinds a healthy rank's attempt. It is no Exception, so that models don't catch it."""


class Replicas:
    """The model of one process alone, which has nothing to agree on."""

    def __init__(self) -> None:
        self.peers = Peers()

    def attempt(self, reduces: bool) -> ContextManager[None]:
        """Surrounds an attempt, which ends with `settle`. `reduces`: it will average gradients."""
        return nullcontext()

    def alone(self) -> ContextManager[None]:
        """Surrounds a pass whose gradients are not to be averaged."""
        return nullcontext()

    def settle(self, status: int) -> int:
        """Take this rank's status (0 is healthy), and return the worst of all."""
        return status

    def rolled_back(self) -> None:
        """The gradients are again those from before the step."""

    def reduce_kept_gradients(self) -> None:
        """Average a window's gradients, when the batch that would have done it was skipped."""

    def needs_rehearsal(self) -> bool:
        """Would a failure of the next attempt leave the ranks unable to go on?"""
        return False

    def close(self) -> None:
        """Training is over."""
