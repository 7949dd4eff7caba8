"""What a comparison of two models found."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from qdqtool.evaluation.outputs.energies import decibels
from qdqtool.evaluation.outputs.tally import OutputMetrics
from qdqtool.evaluation.scores.score import Score
from qdqtool.numerics.formats import Array

RUINED_DB = 6.0
_SAMPLE_SLACK_DB, _LEAST_SLACK_DB = 15.0, 10.0
"""How far a sample may be under the goal for all: sound models vary by about the smaller figure."""


@dataclass(frozen=True)
class Verdict:
    outputs: tuple[OutputMetrics, ...]
    score: Score | None
    """None for plain SQNR, and where there was nothing to score."""
    reason: str
    """Why this metric was used, or why there is no score. It is for people."""
    samples: int
    losses: Array = field(repr=False, compare=False)
    """For each sample, or each batch whose samples cannot be told apart, a figure that grows as the noise does.

    Those of two candidates can be compared pair by pair. All are inf if an output has new NaN or another shape.
    """

    @property
    def deciding(self) -> list[OutputMetrics]:
        return [output for output in self.outputs if output.decides]

    @property
    def sqnr_db(self) -> float | None:
        """What `--min-sqnr` reads: the lowest of the outputs that decide, without padding. None if none has one."""
        if any(output.judged_sqnr_db == -math.inf for output in self.outputs):
            return -math.inf
        return min((each.judged_sqnr_db for each in self.deciding if each.judged_sqnr_db is not None), default=None)

    @property
    def loss_db(self) -> float:
        """The mean loss in decibels, where more is better. For one output and samples of one scale, it is the SQNR."""
        return decibels(1, float(self.losses.mean())) if len(self.losses) else -math.inf

    @property
    def figure_db(self) -> float:
        """The SQNR. The loss stands in where no output has one."""
        return self.loss_db if self.sqnr_db is None else self.sqnr_db

    @property
    def typical_db(self) -> float:
        """The loss of the median sample."""
        return decibels(1, float(np.median(self.losses))) if len(self.losses) else -math.inf

    @property
    def problem(self) -> str | None:
        return first_problem(self.outputs)

    def complaint(self, poor_db: float) -> str | None:
        """What makes the result poor: its score, or an output that no score covers and that is under `poor_db`."""
        if self.problem:
            return f"the {self.problem}"
        if (score := self.score) is not None and score.is_poor:
            return f"its {score.metric} score ({score.meaning}) is only {score.value:.1f}%"
        for output in self.deciding:
            if score is None or output.name not in score.outputs:
                if output.judged_sqnr_db is not None and output.judged_sqnr_db < poor_db:
                    return f'the output "{output.name}" has an SQNR of only {output.judged_sqnr_db:.1f} dB'
                if fault := output.dead_part or lost_samples(output, poor_db):
                    return f'the output "{output.name}" {fault}'
            elif fault := score.kind.blind_spot(output):
                return f'the output "{output.name}" {fault}'
        return None


def sample_margin_db(output: OutputMetrics, total_db: float) -> float:
    """How far the samples are above what each needs on its own, if all together need `total_db`."""
    needed = max(total_db - _SAMPLE_SLACK_DB, min(RUINED_DB, total_db - _LEAST_SLACK_DB))
    return math.inf if output.sample_sqnr_db is None else output.sample_sqnr_db - needed


def lost_samples(output: OutputMetrics, total_db: float) -> str | None:
    """Describes the samples that are ruined, though all together reach `total_db`."""
    if (margin := sample_margin_db(output, total_db)) >= 0 or (output.judged_sqnr_db or 0) < total_db:
        return None
    worst, needed = output.worst_samples[0], (output.sample_sqnr_db or 0) - margin
    return f"has samples under {needed:.0f} dB, which the rest hide: sample {worst.sample} has {worst.sqnr_db:.1f} dB"


def first_problem(outputs: Iterable[OutputMetrics]) -> str | None:
    """What makes a comparison fail whatever the thresholds."""
    return next((f'output "{output.name}" {output.problem}' for output in outputs if output.problem), None)
