"""Greedy decoding, which yields what the decoder is fed at each step."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from calib_formats.checks import check_names, fits, shape_error
from calib_formats.inputs import Batch
from qdqtool.decoding.interface import DECODER_IDS, ENCODER_MASK, HIDDEN_STATES, MASK, Interface
from qdqtool.decoding.tokens import SpecialTokens
from qdqtool.errors import InputError
from qdqtool.graph.model import Model
from qdqtool.numerics.formats import Array
from qdqtool.runtimes.reference import reference_runner
from qdqtool.runtimes.runner import Runner

_Run = Callable[[Model, Batch], dict[str, Any]]


@dataclass(frozen=True)
class Generator:
    """Runs the models anew on every pass, since a step's caches are thousands of times the size of its prompt."""

    decoder: Model
    interface: Interface
    steps: int
    encoder: Model | None = None
    tokens: SpecialTokens = field(default_factory=SpecialTokens)
    libraries: Sequence[str | os.PathLike[str]] = ()

    def batches(self, prompts: Iterable[Batch]) -> Iterator[Batch]:
        """For each batch of prompts, its own feed and those of the `steps` tokens that follow it."""
        with ExitStack() as stack:

            @cache
            def runner(model: Model) -> Runner:
                return stack.enter_context(reference_runner(model, self.libraries))

            def run(model: Model, batch: Batch) -> dict[str, Any]:
                return runner(model).run(
                    {spec.name: batch[spec.name].astype(spec.dtype, copy=False) for spec in model.inputs}
                )

            for prompt in prompts:
                yield from self._decode(self._encode(self.encoder, prompt, run) if self.encoder else prompt, run)

    def _decode(self, prompt: Batch, run: _Run) -> Iterator[Batch]:
        interface, ids = self.interface, prompt[self.interface.ids]
        mask, caches = prompt.get(interface.mask, np.ones_like(ids)), interface.empty_caches(len(ids))
        first = feed = self._feed(caches | interface.derived(ids, mask) | prompt)
        yield feed
        has_ended = np.zeros(len(ids), bool)
        for step in range(self.steps):
            outputs = run(self.decoder, feed)
            token = _next_token(outputs, mask[:, -ids.shape[1] :])
            if (has_ended := has_ended | np.isin(token[:, 0], self.tokens.ends)).all():
                break
            ids = token if caches else np.hstack([ids, token])
            mask, caches = np.hstack([mask, np.ones_like(token)]), interface.next_caches(caches, outputs, step == 0)
            feed = self._feed(prompt | caches | interface.derived(ids, mask))
            if caches:
                yield feed
        if not caches and feed is not first:  # the last feed holds all the others
            yield feed

    def _encode(self, encoder: Model, batch: Batch, run: _Run) -> Batch:
        """The decoder's prompt: what the encoder makes of the batch, and the first tokens."""
        interface, outputs = self.interface, run(encoder, batch)
        hidden = next(iter(outputs.values()))
        mask = batch.get(MASK, np.empty(0))
        mask = mask if mask.shape == hidden.shape[:2] else np.ones(hidden.shape[:2], np.int64)
        made = {HIDDEN_STATES: hidden, ENCODER_MASK: mask, **outputs}
        if interface.mask != MASK:
            made[MASK] = mask
        prompt = {name: array for name, array in made.items() if name in interface.inputs}
        if DECODER_IDS in batch:
            return prompt | {interface.ids: batch[DECODER_IDS]}
        ids = np.zeros((len(hidden), 0), np.int64)
        for token in self.tokens.start:
            if token is None:
                feed = interface.empty_caches(len(ids)) | interface.derived(ids, np.ones_like(ids)) | prompt
                ids = np.hstack([ids, _next_token(run(self.decoder, self._feed(feed)), np.ones_like(ids))])
            else:
                ids = np.hstack([ids, np.full((len(ids), 1), token)])
        return prompt | {interface.ids: ids}

    def _feed(self, values: Batch) -> Batch:
        specs, where = list(self.interface.inputs.values()), "The data, with what can be filled in for a decoder"
        check_names(values, specs, where)
        for spec in specs:
            if not fits(values[spec.name].shape, spec.shape):
                raise shape_error(values[spec.name].shape, spec, where)
        return {spec.name: values[spec.name].astype(spec.dtype, order="C", copy=False) for spec in specs}


def _next_token(outputs: Mapping[str, Array], mask: Array) -> Array:
    """The likeliest token after the last real one of each row, as a column."""
    logits = outputs.get("logits")
    if logits is None or logits.ndim not in (2, 3):
        raise InputError('The decoder has no output "logits" to choose the next token from. Pass --decode-steps 0.')
    logits = logits.reshape(len(mask), -1, logits.shape[-1])
    padding = (mask[:, ::-1] != 0).argmax(axis=1) if logits.shape[1] == mask.shape[1] else 0
    return np.asarray(logits[np.arange(len(mask)), -1 - padding].argmax(axis=-1)[:, None])
