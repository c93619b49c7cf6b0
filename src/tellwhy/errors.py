"""Every error that tellwhy raises on purpose. A message is one line and says what to do."""


class TellwhyError(Exception):
    """The base of tellwhy's errors."""


class UsageError(TellwhyError, ValueError):
    """Wrong use or bad input."""


class JournalError(TellwhyError):
    """The journal cannot be opened, read or written."""


class RunDamaged(JournalError):
    """A run's record is not as it was written."""


class RunHeld(TellwhyError):
    """Another process is working on the run."""


class Undelivered(TellwhyError):
    """The collector did not take the runs. Nothing is lost: they can be sent again."""


class RunNotDone(TellwhyError):
    """A run's answer was read, but the run has none."""


class ToolError(TellwhyError):
    """Raise this in a tool to tell the model what went wrong and whether retrying can help.

    With `needs_person`, a workflow waits until somebody has put it right.
    """

    def __init__(
        self, message: str, *, retryable: bool = False, needs_person: bool = False
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.needs_person = needs_person


class ModelError(TellwhyError):
    """A model gave no usable reply. `retry_after` is the wait that its server asked for."""

    def __init__(
        self, message: str, *, retryable: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after


class ContextOverflow(ModelError):
    """A request was too long. `window` is the model's, in tokens, if its server said."""

    def __init__(self, message: str, window: int | None = None) -> None:
        super().__init__(message)
        self.window = window
