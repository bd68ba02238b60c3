"""The checks that watch a stream of rows. They never change a row: they only warn or refuse, once it has ended."""

from fedrf.errors import InputError


class Verdicts:
    """The warnings about one pass. Unless it is ``strict``, what would be refused is a warning too."""

    def __init__(self, *, strict: bool) -> None:
        self.notes: list[str] = []
        self._strict = strict

    def warn(self, *notes: str) -> None:
        self.notes += notes

    def refuse(self, problem: str) -> None:
        if self._strict:
            raise InputError(problem)
        self.warn(problem)
