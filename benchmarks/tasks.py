"""What a model's users care about, against the float model. A task gives each sample a count and a total.

The score is the sum of the counts over the sum of the totals, so that resampling the samples gives its interval.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

Batch = dict[str, np.ndarray]
Outputs = list[np.ndarray]
Counts = Iterator[tuple[float, float]]

LEAST_CONFIDENCE, LEAST_OVERLAP = 0.5, 0.5


@dataclass(frozen=True)
class Task:
    title: str
    count: Callable[[Batch, Outputs, Outputs], Counts]
    style: str = "{:.1f}"


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def same_class(batch: Batch, expected: Outputs, actual: Outputs) -> Counts:
    for theirs, ours in zip(expected[0], actual[0], strict=True):
        yield 100 * (theirs.argmax() == ours.argmax()), 1


def pooled_cosine(batch: Batch, expected: Outputs, actual: Outputs) -> Counts:
    for mask, theirs, ours in zip(batch["attention_mask"], expected[0], actual[0], strict=True):
        first, second = mask @ theirs, mask @ ours
        yield 100 * first @ second / np.linalg.norm(first) / np.linalg.norm(second), 1


def token_divergence(batch: Batch, expected: Outputs, actual: Outputs) -> Counts:
    for theirs, ours in zip(map(log_softmax, expected[0]), map(log_softmax, actual[0]), strict=True):
        yield (np.exp(theirs) * (theirs - ours)).sum(dtype=np.float64), len(theirs)


def same_characters(batch: Batch, expected: Outputs, actual: Outputs) -> Counts:
    """Of the greedy CTC transcripts, whose blank is class 0."""
    for pair in zip(expected[0], actual[0], strict=True):
        theirs, ours = ([code for code, _ in itertools.groupby(logits.argmax(axis=-1)) if code] for logits in pair)
        yield 100 * (len(theirs) - edit_distance(theirs, ours)), len(theirs)


def edit_distance(first: list[int], second: list[int]) -> int:
    row = list(range(len(second) + 1))
    for number, left in enumerate(first, 1):
        above, row = row, [number]
        for index, right in enumerate(second):
            row.append(min(above[index] + (left != right), above[index + 1] + 1, row[-1] + 1))
    return row[-1]


def same_boxes(batch: Batch, expected: Outputs, actual: Outputs) -> Counts:
    """F1 of DETR's detections. A box matches one of its own class, once."""
    for theirs, ours in zip(map(detections, *expected), map(detections, *actual), strict=True):
        total, matches = len(theirs) + len(ours), 0
        for label, box in theirs:
            overlaps = [overlap(box, other) if kind == label else 0 for kind, other in ours]
            if max(overlaps, default=0) > LEAST_OVERLAP:
                matches += 1
                del ours[int(np.argmax(overlaps))]
        yield 200 * matches, total


def detections(logits: np.ndarray, boxes: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each confident query's class and corners. The last class means that there is no object."""
    odds = np.exp(log_softmax(logits))[:, :-1]
    corners = np.stack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], axis=1)
    return [(row.argmax(), box) for row, box in zip(odds, corners, strict=True) if row.max() > LEAST_CONFIDENCE]


def overlap(first: np.ndarray, second: np.ndarray) -> float:
    shared = (np.minimum(first[1], second[1]) - np.maximum(first[0], second[0])).clip(0).prod()
    return float(shared / (np.diff(first, axis=0).prod() + np.diff(second, axis=0).prod() - shared))


TASKS = {
    "classes": Task("same class %", same_class),
    "embeddings": Task("cosine %", pooled_cosine, "{:.2f}"),
    "tokens": Task("KL", token_divergence, "{:.3f}"),
    "speech": Task("same characters %", same_characters),
    "boxes": Task("F1 of boxes", same_boxes),
}
