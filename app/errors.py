"""Every error that reaches a user.

UserError                the operator's mistake: printed as one message, with no traceback
RequestError             ends one request, with a status and an outcome for the metrics
    Invalid 400, Unauthorized 401, Forbidden 403, NotFound 404, TimedOut 408, TooLarge 413,
    Unsupported 415, Refused 429, HeadTooLarge 431, Failed 500, Unimplemented 501,
    Unavailable 503, Expired 504
"""

from typing import ClassVar


class UserError(Exception):
    pass


class RequestError(Exception):
    """Its text goes to the client, so it never holds a path, a host name or a traceback."""

    status: ClassVar[int]
    outcome: ClassVar[str] = "invalid"
    # What OpenAI's clients know it by.
    code: ClassVar[str | None] = None


class Invalid(RequestError):
    status = 400


class PromptTooLong(Invalid):
    code = "context_length_exceeded"


class Unauthorized(RequestError):
    status = 401


class Forbidden(RequestError):
    status = 403


class NotFound(RequestError):
    status = 404


class TimedOut(RequestError):
    status = 408


class TooLarge(RequestError):
    status = 413


class HeadTooLarge(RequestError):
    status = 431


class Unsupported(RequestError):
    status = 415


class Refused(RequestError):
    status = 429
    outcome = "refused"

    def __init__(self, text: str, retry_after: float) -> None:
        super().__init__(text)
        self.retry_after = retry_after


class Failed(RequestError):
    status = 500
    outcome = "failed"


class Unavailable(RequestError):
    status = 503
    outcome = "refused"


class Unimplemented(RequestError):
    status = 501


# These three exist because a Python model may name them, and gRPC has a code for each.


class AlreadyExists(Invalid):
    pass


class Cancelled(Invalid):
    pass


class Unknown(Invalid):
    pass


class LoadFailure(Unavailable):
    """A model that the server knows cannot be loaded."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(reason)
        self.name = name


class NotLoaded(Unavailable):
    """The request can be answered once the model is loaded: see `Call.when_loaded`."""

    def __init__(self, name: str) -> None:
        super().__init__(f"model {name!r} is being loaded")
        self.name = name


class Expired(RequestError):
    status = 504
    outcome = "expired"


def forget_frames(error: BaseException | None) -> None:
    """Drops its traceback and its causes'. They often lie in a cycle with all of a request's data.

    That would be freed only by a rare collection, long after it had stopped counting as held.
    """
    if error is not None and error.__traceback__:
        error.__traceback__ = None
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for cause in (error.__cause__, error.__context__, *members):
            forget_frames(cause)
