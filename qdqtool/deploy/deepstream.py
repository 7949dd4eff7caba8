"""A config for DeepStream's nvinfer, which feeds a model FP32 values of scale * (pixel - offset), and pads with black.

Its keys follow NVIDIA/DeepStream 9.1, src/utils/nvdsinfer.
"""

import ast
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import helper

from calib_formats.inputs import format_shape
from calib_formats.preprocessing import Preprocessing
from qdqtool.deploy.folder import MODEL, write_model
from qdqtool.deploy.scripts import BUILD_SCRIPT, write_build_script
from qdqtool.emission.io_types import set_io_types
from qdqtool.errors import InputError
from qdqtool.graph.files.to_onnx import type_number
from qdqtool.graph.model import Model, Value, replace_uses
from qdqtool.graph.operators.traits import LAYOUT_OPS, producer_past
from qdqtool.numerics.formats import FLOAT32
from qdqtool.runtimes.engine import Profile
from qdqtool.stats import ShapeRange
from qdqtool.targets.tensorrt.engine.headroom import Profiles
from qdqtool.targets.tensorrt.platform import Platform

CONFIG = "config_infer.txt"
_STRONGLY_TYPED_SINCE = (10, 14)
"""The TensorRT of DeepStream 9.0, the first whose nvinfer can build strongly typed."""
_FILTERS = {0: 0, 1: 4, 3: 2}
"""From Pillow's numbers to nvinfer's: nearest, Lanczos and cubic. All others become bilinear."""
_BILINEAR = 1


@dataclass(frozen=True)
class _Frames:
    """The batch that nvinfer makes."""

    batch: int
    has_fixed_batch: bool
    channels: int
    size: tuple[int, int]
    channels_last: bool

    def shape(self, batch: int) -> tuple[int, ...]:
        return (batch, *self.size, self.channels) if self.channels_last else (batch, self.channels, *self.size)


def write_deepstream(
    folder: Path,
    model: Model,
    source: Path | None,
    profile: Profile,
    is_given: bool,
    steps: Preprocessing | None,
    platform: Platform | None,
) -> tuple[Profiles, list[str]]:
    """Returns the engine's profile, and what was changed in the model.

    `source` is the model's file, if it has one. A `profile` that `is_given` by the user wins over the size of `steps`.
    """
    frames = _frames(model, profile, None if is_given or steps is None else steps.size)
    takes_pixels = model.inputs[0].dtype.kind in "iu"
    if steps is None and not takes_pixels:
        raise InputError(
            "DeepStream must prepare frames as calibration did, but the model was not calibrated on image "
            "files. Say how with --mean and --std, --pixel-range, --letterbox or --preprocessor-config."
        )
    steps = steps or Preprocessing()
    _check_geometry(steps, frames)
    scale, mean, std = (1.0, None, None) if takes_pixels else (steps.scale, steps.mean, steps.std)
    order = slice(None, None, -1 if steps.bgr else 1)
    offsets, divisors = (np.resize(each, frames.channels)[order] for each in (np.divide(mean or 0, scale), std or 1.0))
    is_uniform = len(set(divisors)) == 1
    model, changes = _mended(model, frames, None if is_uniform else divisors)
    write_model(model, folder / MODEL, None if changes else source)

    engine = f"{MODEL}_b{frames.batch}_gpu0_fp32.engine"  # nvinfer's own name for it
    ends = ShapeRange(*map(frames.shape, (frames.batch if frames.has_fixed_batch else 1, frames.batch, frames.batch)))
    profiles = Profiles(dict.fromkeys(profile, ends))
    write_build_script(folder, MODEL, engine, profiles)
    lines = ["[property]", "gie-unique-id=1", f"batch-size={frames.batch}", f"model-engine-file={engine}"]
    if platform is None or platform.has(_STRONGLY_TYPED_SINCE):
        lines += [
            f"# DeepStream 9.0 and later can build the engine. For earlier ones, run {BUILD_SCRIPT} and drop these two."
        ]
        lines += [f"onnx-file={MODEL}", "strongly-typed=1"]
    else:
        lines += [f"# {BUILD_SCRIPT} makes the engine. Add no onnx-file: this DeepStream would build it weakly typed."]
    lines += [
        "# The model holds its own types. Any other mode would override them.",
        "network-mode=0",
        f"infer-dims={frames.channels};{frames.size[0]};{frames.size[1]}",
        f"network-input-order={int(frames.channels_last)}",
        f"model-color-format={2 if frames.channels == 1 else int(steps.bgr)}",
        f"net-scale-factor={scale / divisors[0] if is_uniform else scale:.10g}",
        f"offsets={';'.join(f'{offset:.8g}' for offset in offsets)}",
        f"maintain-aspect-ratio={int(bool(steps.letterbox))}",
        f"symmetric-padding={int(bool(steps.letterbox))}",
        f"scaling-filter={_BILINEAR if steps.letterbox else _FILTERS.get(steps.resample, _BILINEAR)}",
        *_outputs(folder, model),
    ]
    (folder / CONFIG).write_bytes("\n".join([*lines, ""]).encode())
    return profiles, changes


def _frames(model: Model, profile: Profile, size: tuple[int, int] | None) -> _Frames:
    """`size` stands in for the profile's where the model leaves the sides open."""
    declared = (model.inputs[0].shape or ()) if len(model.inputs) == 1 else ()
    if len(declared) == 4:
        ranges = profile.get(model.inputs[0].name)
        batch, *rest = (ranges.max[0], *ranges.opt[1:]) if ranges else (int(each or 0) for each in declared)
        for channels, sides in ((0, (1, 2)), (2, (0, 1))):
            if rest[channels] in (1, 3):
                is_open = not any(isinstance(declared[1 + side], int) for side in sides)
                size = size if size and is_open else (rest[sides[0]], rest[sides[1]])
                return _Frames(batch, isinstance(declared[0], int), rest[channels], size, channels_last=bool(channels))
    found = ", ".join(f'"{each.name}" {format_shape(each.shape)}' for each in model.inputs)
    raise InputError(f"nvinfer feeds one batch of images, NCHW or NHWC, but the model takes {found}.")


def _check_geometry(steps: Preprocessing, frames: _Frames) -> None:
    size = "{}x{}".format(*frames.size)
    if steps.letterbox and steps.fill:
        raise InputError(
            f"DeepStream pads with black, but this model's images are padded with {steps.fill}. "
            "Quantize it from images with --pad-value 0, and check its score with that flag too."
        )
    is_padded = isinstance(steps.resize, tuple) and steps.padded(*steps.resize) != steps.resize
    if not steps.letterbox and (isinstance(steps.resize, int) or steps.crop not in (None, steps.resize) or is_padded):
        raise InputError(
            "DeepStream stretches or letterboxes a whole frame, but this model's images are cropped or keep their own "
            f"proportions. Quantize it from images with --resize {size} and no crop, or with --letterbox {size} "
            "--pad-value 0, and check its score with those flags too."
        )


def _mended(model: Model, frames: _Frames, divisors: np.ndarray | None) -> tuple[Model, list[str]]:
    """A copy with FP32 at both ends, which divides each channel by its own of the `divisors`."""
    model, changes = model.copy(), []
    old = model.graph.inputs[0]
    if old.dtype != FLOAT32 or divisors is not None:
        near, name = model.graph.nodes[0], old.name
        declared = helper.make_value_info(name, old.declared.type)
        declared.type.tensor_type.elem_type = type_number(FLOAT32)
        replace_uses(old, fed := model.value(f"{name}_fed", old.dtype))
        model.graph.inputs[0] = values = Value(name, FLOAT32, declared)
        if divisors is not None:
            factors = (1 / divisors).astype(FLOAT32).reshape((1, 1, 1, -1) if frames.channels_last else (1, -1, 1, 1))
            constant = model.constant(f"{name}_factors", factors)
            values = model.add("Mul", [values, constant], name, near, output=fed if old.dtype == FLOAT32 else None)
            changes.append("it divides each channel by its deviation, since DeepStream has one scale for all")
        if old.dtype != FLOAT32:
            model.add("Cast", [values], name, near, output=fed, to=type_number(old.dtype))
            changes.append("its input is FP32, which is what DeepStream writes")
        model.cleanup()
    if halves := {tensor.name: "fp32" for tensor in model.graph.outputs if tensor.is_half}:
        set_io_types(model, halves)
        changes.append("its outputs are FP32, which is what DeepStream's parsers read")
    return model, changes


def _outputs(folder: Path, model: Model) -> list[str]:
    """nvinfer reads a classifier's probabilities itself. Any other output needs a parser of the user's."""
    labels, (output, *others) = _labels(model), model.graph.outputs
    last = producer_past(output, LAYOUT_OPS)
    rank = len(output.declared.type.tensor_type.shape.dim) if output.declared else 0
    is_classifier = not others and rank == 2 and last is not None and last.is_a("Softmax")
    if labels:
        (folder / "labels.txt").write_bytes(f"{(';' if is_classifier else chr(10)).join(labels)}\n".encode())
    lines = ["labelfile-path=labels.txt"] if labels else []
    if is_classifier:
        return [*lines, "network-type=1", "classifier-threshold=0.5"]
    return [
        *lines,
        *([f"num-detected-classes={len(labels)}"] if labels else []),
        "# The outputs are attached to each frame as they are. For boxes, set network-type=0, and name a parser for",
        "# this model's head in custom-lib-path and parse-bbox-func-name.",
        "network-type=100",
        "output-tensor-meta=1",
    ]


def _labels(model: Model) -> list[str]:
    """The class names of an Ultralytics export. Lines and semicolons separate them in nvinfer's file."""
    text = next((entry.value for entry in model.header.metadata_props if entry.key == "names"), "{}")
    with suppress(AttributeError, SyntaxError, TypeError, ValueError):
        names = sorted(ast.literal_eval(text).items())
        return [" ".join(str(name).replace(";", ",").split()) or str(number) for number, name in names]
    return []
