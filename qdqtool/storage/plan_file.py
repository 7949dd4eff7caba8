"""The plan file: JSON that a person can edit, with its arrays in an NPZ beside it. docs/formats.md describes it."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from calib_formats.files import Outputs
from calib_formats.text import load_text, parse_json
from qdqtool.efforts import ALGORITHMS
from qdqtool.errors import InputError
from qdqtool.numerics.formats import FLOAT32, FORMATS, Array, DType
from qdqtool.plan import OUTPUT, NodePlan, Plan, Quantizer
from qdqtool.reasons import Reason, ReasonCode, Step, Why
from qdqtool.settings import CHOICES, IO_TYPES, ROTATIONS
from qdqtool.stats import ShapeRange, Source
from qdqtool.storage.archive import read_arrays, write_arrays
from qdqtool.storage.entries import Entry
from qdqtool.storage.versions import VERSION_1_PASSES, check_version

VERSION = 2
MAX_BYTES = 256 << 20

_SETTINGS = ("format", "target", "high_precision", "effort")
_TOP = ("model", "passes", *_SETTINGS, "gpu", "tensorrt", "algorithms", "opset", "source")
_NODE_ARRAYS = ("equalization", "shift", "bias_correction")
_VERSION_1_CODES: dict[str, ReasonCode] = {
    "quantized already": Why.ALREADY_QUANTIZED,
    "equalized at": Step.EQUALIZED,
    "range by": Step.RANGE_BY_METHOD,
    "range ": Step.RANGE_SEARCHED,
}
"""Version 1 stored texts alone. These are the beginnings of those that decide something."""
_REMEDY = "Keep a plan and its .npz file together, or save the plan again with --save-plan."


def arrays_path(plan_path: Path) -> Path:
    return plan_path.with_name(f"{plan_path.name.removesuffix('.json')}.npz")


def write_plan(plan: Plan, path: Path, outputs: Outputs) -> None:
    arrays: dict[str, Array] = {}
    codes: dict[str, object] = {}

    def keep(array: Array) -> str:
        key = f"array_{len(arrays)}"
        arrays[key] = array.view(_stored_type(array.dtype))
        return key

    def text(reason: Reason) -> str:
        # JSON has no infinity.
        parameters = {k: str(v) if v in (math.inf, -math.inf) or v != v else v for k, v in reason.parameters.items()}
        codes[reason.text] = {"code": reason.code, **parameters}
        return reason.text

    def site(quantizer: Quantizer) -> dict[str, object]:
        scale = quantizer.scale
        entry = {
            "format": quantizer.format,
            "scale": None if scale is None else keep(scale) if scale.ndim else float(str(scale.astype(FLOAT32))),
            "axis": quantizer.axis,
            **{name: getattr(quantizer, name) or None for name in ("zero_point", "block_size", "per_token", "limit")},
            "codes": None if quantizer.codes is None else keep(quantizer.codes),
        }
        return {name: value for name, value in entry.items() if value is not None}

    def node(entry: NodePlan) -> dict[str, object]:
        sites = {"output" if slot == OUTPUT else str(slot): site(q) for slot, q in entry.sites.items()}
        kept = {name: keep(array) for name in _NODE_ARRAYS if (array := getattr(entry, name)) is not None}
        extras = {
            "parts": entry.parts > 1 and entry.parts,
            "method": entry.method,
            "rotation": entry.rotation,
            "deep_fold": entry.deep_fold,
            "steps": [*map(text, entry.steps)],
        }
        return {
            "reason": text(entry.reason),
            "sites": sites,
            **kept,
            **{k: value for k, value in extras.items() if value},
        }

    nodes = {name: node(entry) for name, entry in plan.nodes.items()}
    content = {
        "qdqtool_plan": VERSION,
        **{name: getattr(plan, name) for name in _TOP},
        "arrays": {"file": arrays_path(path).name, "sha256": _hash(arrays)},
        "quantized": nodes,
        "float": {name: text(reason) for name, reason in plan.skipped.items()},
        "fp32": {name: text(reason) for name, reason in plan.fp32.items()},
        "floored": plan.floored,
        **({"io_types": dict(plan.io_types)} if plan.io_types else {}),
        **({"tables": plan.tables} if plan.tables else {}),
        **({"shares_codes": True} if plan.shares_codes else {}),
        "shapes": {name: asdict(span) for name, span in plan.shapes.items()},
        "reasons": codes,
    }
    write_arrays(outputs.create(arrays_path(path)), arrays)
    outputs.create(path).write((json.dumps(content, indent=2) + "\n").encode())


def read_plan(path: Path) -> tuple[Plan, Path]:
    """The plan, and the file of its arrays."""
    top = Entry(parse_json(load_text(path, MAX_BYTES), path), str(path))
    check_version(version := top.get("qdqtool_plan", object), VERSION, "plan", path)
    sections = ("arrays", "quantized", "float", "fp32", "floored", "shapes", "reasons")
    top.allow("qdqtool_plan", *_TOP, "io_types", "tables", "shares_codes", *sections)
    named = path.with_name(Path(top.child("arrays").need("file", str)).name or "arrays.npz")
    beside = named if named.is_file() or not arrays_path(path).is_file() else arrays_path(path)
    arrays = read_arrays(beside, _REMEDY)
    if _hash(arrays) != top.child("arrays").need("sha256", str):
        raise InputError(f"{beside} is not the file that {path} was saved with. {_REMEDY}")
    reason = partial(_reason, top.child("reasons"))
    plan = Plan(
        model=top.need("model", str),
        passes=tuple(map(str, top.need("passes", list))) if version > 1 else VERSION_1_PASSES,
        algorithms=top.child("algorithms").allow(*ALGORITHMS).all(bool),
        **{name: top.choice(name, CHOICES[name]) for name in _SETTINGS},
        gpu=top.choice("gpu", (None, *CHOICES["gpu"])),
        tensorrt=top.get("tensorrt", str),
        opset=top.get("opset", int),
        source=top.choice("source", get_args(Source)),
        nodes={name: _node(entry, arrays, reason) for name, entry in top.child("quantized").children()},
        skipped={name: reason(text) for name, text in top.child("float").all(str).items()},
        fp32={name: reason(text) for name, text in top.child("fp32").all(str).items()},
        io_types={name: top.child("io_types").choice(name, IO_TYPES) for name in top.child("io_types").content},
        tables=tuple(map(str, top.get("tables", list) or ())),
        shares_codes=bool(top.get("shares_codes", bool)),
        floored=tuple(map(str, top.get("floored", list) or ())),
        shapes={name: entry.convert(ShapeRange.from_json) for name, entry in top.child("shapes").children()},
    )
    return plan, beside


def _reason(codes: Entry, text: str) -> Reason:
    """The reason behind a text: by the file's table of codes, or else in a person's own words."""
    if text in codes.content:
        entry = codes.child(text)
        return Reason(entry.need("code", str), text, {k: v for k, v in entry.content.items() if k != "code"})
    why = next((why for start, why in _VERSION_1_CODES.items() if text.startswith(start)), Why.STATED)
    return Reason(why.code, text)


def _node(entry: Entry, arrays: Mapping[str, Array], reason: Callable[[str], Reason]) -> NodePlan:
    entry.allow("reason", "sites", *_NODE_ARRAYS, "deep_fold", "parts", "method", "rotation", "steps")
    sites = entry.child("sites").allow(*map(str, range(8)), "output")
    equalization, shift, correction = (_array(entry, name, arrays) for name in _NODE_ARRAYS)
    return NodePlan(
        reason(entry.get("reason", str) or "set in the plan"),
        {OUTPUT if slot == "output" else int(slot): _site(site, arrays) for slot, site in sites.children()},
        equalization,
        shift,
        correction,
        bool(entry.get("deep_fold", bool)),
        entry.get("parts", int) or 1,
        entry.choice("method", (None, *CHOICES["method"])),
        tuple(reason(str(step)) for step in entry.get("steps", list) or ()),
        rotation=entry.choice("rotation", (None, *ROTATIONS)),
    )


def _site(entry: Entry, arrays: Mapping[str, Array]) -> Quantizer:
    entry.allow("format", "scale", "zero_point", "axis", "block_size", "per_token", "limit", "codes")
    row = FORMATS[entry.choice("format", tuple(FORMATS))]
    number = entry.get("scale", (int, float, str))
    if isinstance(number, int | float) and not 2.0**-126 <= number < 2.0**127:
        raise entry.error(f'"scale" is {number}, but must be positive, and within the range of FP32')
    scale = np.array(number, FLOAT32) if isinstance(number, int | float) else _array(entry, "scale", arrays)
    if not row.qmin <= (zero_point := entry.get("zero_point", int) or 0) <= row.qmax:
        raise entry.error(f'"zero_point" is {zero_point}, which {row.name} cannot hold')
    if (codes := _array(entry, "codes", arrays)) is not None and codes.dtype != _stored_type(row.dtype):
        raise entry.error(f'its "codes" are not {row.name}; remove them and the "scale" to fit it again')
    return Quantizer(
        row.name,
        scale,
        zero_point,
        entry.get("axis", int),
        entry.choice("block_size", (None, *CHOICES["block_size"])),
        bool(entry.get("per_token", bool)),
        entry.get("limit", int),
        None if codes is None else codes.view(row.dtype),
    )


def _array(entry: Entry, name: str, arrays: Mapping[str, Array]) -> Array | None:
    key = entry.get(name, str)
    if key is not None and key not in arrays:
        raise entry.error(f'"{name}" is "{key}", but the plan\'s .npz file has no such array')
    return None if key is None else arrays[key]


def _stored_type(dtype: DType) -> DType:
    """NPY has no name for FP8 and INT4."""
    return dtype if dtype.kind in "fiu" and dtype.isbuiltin == 1 else np.dtype(np.uint8)


def _hash(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
