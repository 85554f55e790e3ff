"""The two kinds of expected error, and how any error is shown to the user."""

import errno


class UserError(Exception):
    """A problem that only the user can fix. It prints as one sentence and is never retried."""


class TransientError(Exception):
    """A fault of the machine or the network, which a retry may get past."""


def causes(error: BaseException) -> list[BaseException]:
    """The error and its chain of causes."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def is_disk_full(error: BaseException) -> bool:
    # Git, SQLite, Arrow and Spark pass the errno on as text only.
    return any(
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or "No space left on device" in str(cause)
        or "disk is full" in str(cause)
        for cause in causes(error)
    )


def describe(error: BaseException) -> str:
    """One line that names the cause."""
    if is_disk_full(error):
        return "The disk is full: free some space and run the same command again."
    if isinstance(error, UserError | TransientError):
        return str(error)
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
