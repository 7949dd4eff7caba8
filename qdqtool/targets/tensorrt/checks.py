"""Warns of what another runtime will make of a model that is meant for TensorRT."""

import os
from collections.abc import Sequence

from qdqtool.graph.model import Model
from qdqtool.graph.quantized.qdq import existing_quantizers
from qdqtool.notices import warn
from qdqtool.numerics.formats import FLOAT8


def warn_of_dropped_relus(model: Model, libraries: Sequence[str | os.PathLike[str]]) -> None:
    """ONNX Runtime's optimizer takes any Q with a zero point of 0 that is not INT8 to do a Relu's work."""
    sources = [q.source for q in existing_quantizers(model) if q.dtype == FLOAT8]
    if any(source.producer and source.producer.is_a("Relu") and source.only_consumer for source in sources):
        warn(
            "ONNX Runtime's optimizer drops a Relu before an FP8 QuantizeLinear, which gives wrong results; TensorRT "
            "is not affected. To run this model in ONNX Runtime, set graph_optimization_level to ORT_DISABLE_ALL."
        )
