"""The subcommands of `hotpass`. Each adds its parser, and imports torch only when it runs."""


class CommandError(Exception):
    """A command cannot do what it was asked. The message is all that the user needs."""
