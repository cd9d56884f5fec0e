"""How long work tells its caller where it is."""

from collections.abc import Callable

type Progress = Callable[[str, int, int], None]  # the stage, the steps done, and the steps in all


def silent(stage: str, done: int, total: int) -> None:
    pass
