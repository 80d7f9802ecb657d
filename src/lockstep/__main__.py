"""Where the command starts. It imports nothing until Ctrl-C can be caught."""

import sys

_INTERRUPTED = 130  # as a shell reports it, and as typer does once a command runs


def main() -> None:
    try:
        from lockstep import cli

        cli.main()
    except (KeyboardInterrupt, Exception) as error:
        if not _is_interrupt(error):
            raise
        sys.exit(_INTERRUPTED)


def _is_interrupt(error: BaseException | None) -> bool:
    """A module that is being imported may raise an error of its own in its place."""
    if error is None:
        return False
    return isinstance(error, KeyboardInterrupt) or _is_interrupt(
        error.__cause__ or error.__context__
    )


if __name__ == "__main__":
    main()
