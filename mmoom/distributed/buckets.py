"""Know when DDP is about to send a bucket. It does that in C++, where no wrapper sees it."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence


class BucketCountdown:
    """DDP sends its buckets in order, each as soon as all its parameters have their gradients.

    `bucket_of` has each parameter's bucket. `before_sending` is called during backward.
    """

    def __init__(self, bucket_of: Sequence[int], before_sending: Callable[[], None]) -> None:
        self._bucket_of = bucket_of
        self._before_sending = before_sending
        self._missing: list[int] = []
        self._sent = 0

    def start(self, gradients: Mapping[int, int]) -> None:
        """Take how many gradients each parameter will get."""
        self._missing, self._sent = [0] * (max(self._bucket_of) + 1), 0
        for parameter, count in gradients.items():
            self._missing[self._bucket_of[parameter]] += count

    def stop(self) -> None:
        self._missing = []

    def before_gradient(self, parameter: int, _: object) -> None:
        missing, already_sent = self._missing, self._sent
        if not missing:
            return
        missing[self._bucket_of[parameter]] -= 1
        while self._sent < len(missing) and missing[self._sent] <= 0:
            self._sent += 1
        if self._sent > already_sent:
            self._before_sending()
