"""The one exception that means "the input is at fault"."""


class PreferError(ValueError):
    """A mistake that the user can mend. The message is one line and names the cause."""


def first_line(error: BaseException) -> str:
    """What another library's exception says, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
