"""The error that mmoom raises when it ends a run."""


class TrainingStopped(RuntimeError):
    """A fault that won't go away, or a set-up that can't be protected. The text says which."""
