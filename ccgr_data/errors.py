"""The errors that this library raises on purpose."""


class CCGRError(Exception):
    """Base of every expected error. Its message is meant to be read without a traceback."""


class UsageError(CCGRError, ValueError):
    """The request cannot be met as it stands. Commands exit with 2."""


class DataError(CCGRError):
    """The data is damaged, missing or out of reach. Commands exit with 1."""


class LostError(DataError):
    """Stored bytes are gone or changed, not just out of reach."""


def keep_traceback(error: BaseException) -> None:
    """Mark an error in a user's own code, which a command then prints with its traceback."""
    vars(error)["in_user_code"] = True


def is_in_user_code(error: BaseException) -> bool:
    return "in_user_code" in vars(error)
