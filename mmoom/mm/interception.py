"""Take over one call of a model's step."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable

from torch import nn

from mmoom.patching import patched


class Interception:
    """The wrapper takes itself off as it is called.

    So between steps, and after any error, the model can be copied, pickled or compiled as usual.
    """

    def __init__(self) -> None:
        self._patch = ExitStack()

    def arm(self, model: nn.Module, name: str, around: Callable[..., Any]) -> None:
        """The next `model.name(...)` becomes `around(the real method, ...)`."""
        self.disarm()
        method = getattr(model, name)

        def intercepted(*args: Any, **kwargs: Any) -> Any:
            self.disarm()
            return around(method, *args, **kwargs)

        self._patch.enter_context(patched(model, name, intercepted))

    def disarm(self) -> None:
        self._patch.close()
