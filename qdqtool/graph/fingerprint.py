"""Tells one model from another, however its files are laid out."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx

from qdqtool.graph.files.to_onnx import write_node
from qdqtool.graph.model import Model, Weight

_THREADS = 2
"""Each holds a weight in memory."""


def fingerprint(model: Model) -> str:
    """A hash of the nodes and weights of a model as loaded. Stored files carry it, so it must never change."""
    parts = [_digest(f"opset {model.opset}".encode())]
    for node in model.graph.walk():
        proto = write_node(node, onnx.NodeProto())
        wiring = repr((node.op, node.domain, list(proto.input), list(proto.output))).encode()
        parts.append(_digest(wiring, *sorted(a.SerializeToString(deterministic=True) for a in proto.attribute)))
    with ThreadPoolExecutor(_THREADS) as pool:
        parts += pool.map(_weight_digest, model.weights())
    return _digest(*sorted(parts)).hex()


def _weight_digest(weight: Weight) -> bytes:
    values = np.ascontiguousarray(weight.values).reshape(-1)
    content = repr(values.tolist()).encode() if values.dtype == object else values.view(np.uint8).data
    return _digest(repr((weight.name, weight.shape, weight.dtype.name)).encode(), content)


def _digest(*parts: bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()
