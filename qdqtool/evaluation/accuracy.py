"""What one run of a candidate showed: its verdict, or why it must not be delivered."""

import math
from dataclasses import dataclass

import numpy as np

from qdqtool.evaluation.verdict import Verdict
from qdqtool.numerics.formats import Array


@dataclass(frozen=True, eq=False)
class Accuracy:
    verdict: Verdict | None
    """None if the model did not run."""
    fault: str | None = None
    """Why the model must not be delivered."""
    faulty_output: str | None = None

    @property
    def sqnr_db(self) -> float:
        return -math.inf if self.fault or self.verdict is None else self.verdict.figure_db

    @property
    def level_db(self) -> float:
        """The lower of that and the loss, which weighs an output's parts apart: boxes then do not hide their scores."""
        return min(self.sqnr_db, self.verdict.loss_db) if self.verdict else -math.inf

    @property
    def losses(self) -> Array:
        """The verdict's, by which two models are compared. A fault loses to any."""
        return np.full(1, np.inf) if self.fault or self.verdict is None else self.verdict.losses
