import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from qdqtool.cli import options
from qdqtool.cli.accuracy import show_gates, show_score
from qdqtool.cli.command import Subcommand
from qdqtool.cli.estimate import show_estimate
from qdqtool.cli.findings import percent
from qdqtool.cli.settings import settings
from qdqtool.cli.terminal import command_line, file_size, is_verbose, paragraph, repeated_command, say, table
from qdqtool.cost.estimate import WORTHWHILE, Estimate
from qdqtool.evaluation.report.wording import covered_bits, figure
from qdqtool.notices import quoted
from qdqtool.reasons import Why

if TYPE_CHECKING:
    from qdqtool.workflows.quantize import QuantizeResult
    from qdqtool.workflows.summary import FrontierRow, NodeGroup, RemedyUsed

_EXAMPLE = """\
qdqtool quantize model.onnx -d calib/
qdqtool quantize model.onnx -d calib/ --format auto --min-score 99 --gpu l4 --shapes images=8x3x640x640
qdqtool quantize model.onnx --format fp8 --exclude '^/head/'
qdqtool quantize model.int8.onnx --format fp8 -o model.fp8.onnx"""
_SAMPLES = {"random": "random samples", "int8": "samples, against the INT8 model"}


def show_quantized(result: "QuantizeResult") -> None:
    """The verdict, the frontier and the next command. `--verbose` adds what was done to each layer."""
    say(*_verdict(result))
    say(_accuracy(result))
    show_gates(result.gates)
    if len(result.frontier) > 1:
        say()
        bits = covered_bits([result.frontier[0].format, *(group.precision for group in result.quantized)])
        headers = ["", "format", ">ms", ">speed-up", ">score", ">SQNR dB", f">in {bits}", "chosen by"]
        table(headers, map(_frontier_cells, result.frontier))
    if is_verbose():
        _show_details(result)
    elif result.estimate is not None:
        say()
        _show_basis(result, result.estimate)
    sizes = f"{file_size(result.input_bytes or 0)} -> {file_size(result.output_bytes or 0)}"
    say(f"Wrote {result.output} ({sizes}){f' and {result.plan}' if result.plan else ''}", "bold green")
    if command := _next_command(result):
        say(f"Next: {command}")


def _verdict(result: "QuantizeResult") -> tuple[str, str]:
    """The first line, and its style."""
    name, found = result.format.upper(), result.estimate
    goal = " ".join(f"--{gate.name} {gate.threshold:g}" for gate in result.gates)
    if result.refusals:
        refused = quoted([node for refusal in result.refusals for node in refusal.nodes], 1)
        return f"Do not ship it: TensorRT will refuse {refused}. The warning says what to change.", "bold red"
    if not result.quantized:
        if any(group.reason_code == Why.FLOAT_IS_FASTEST.code for group in result.left_in_float):
            kept = f"keeps {goal}" if goal else "is accurate enough"
            return f"Nothing was quantized: {name} is the fastest model found that {kept}.", "bold yellow"
        return f"Nothing was quantized: the model now computes in {result.high_precision.upper()}.", "bold"
    speed = f" is estimated at {figure(found.speedup, 2)}x the speed of FP16 on the {found.gpu}" if found else ""
    if result.is_poor:
        return f"Do not ship it: {name} loses too much accuracy{speed and f', and{speed}'}.", "bold red"
    if found and found.speedup < WORTHWHILE:
        batch = f" It would pay from a batch of {result.pays_from_batch}." if result.pays_from_batch else ""
        return f"For speed, FP16 is the better choice at these shapes: {name}{speed}.{batch}", "bold yellow"
    if result.calibration == "random":
        return (
            f"Do not ship it, since it was calibrated on random data: {name}{speed or ' is for timing'}.",
            "bold yellow",
        )
    if goal:
        return f"Ship it: {name} keeps {goal}{speed and f', and{speed}'}.", "bold green"
    return f"Ship it if the accuracy below is enough{speed and f': {name}{speed}'}.", "bold green"


def _accuracy(result: "QuantizeResult") -> str:
    if not result.checked_samples:
        return "Its accuracy was not checked, since there were no samples to run. Add -d DATA."
    figures = [] if result.sqnr_db is None else [f"an SQNR of {figure(result.sqnr_db)} dB"]
    if score := result.score:
        interval = f"{figure(score.low, 2)} to {score.high:.2f} on other data"
        figures.insert(0, f"a {score.metric} score of {figure(score.value, 2)}% (likely {interval})")
    samples = _SAMPLES.get(result.calibration, "held-out samples" if result.held_out else "samples of the data given")
    return f"On {result.checked_samples} {samples}, it has {' and '.join(figures) or 'no SQNR and no score'}."


def _frontier_cells(row: "FrontierRow") -> tuple[str, ...]:
    time = ("-", "-") if row.milliseconds is None else (f"{row.milliseconds:#.3g}", f"{figure(row.speedup, 2)}x")
    accuracy = figure(row.score, 2), figure(row.sqnr_db)
    return "*" * row.chosen, row.format, *time, *accuracy, percent(row.coverage), row.goal or ""


def _show_basis(result: "QuantizeResult", found: Estimate) -> None:
    shapes = [f"{name}={'x'.join(map(str, shape))}" for name, shape in result.shapes.items() if shape]
    basis = "measured layer times" if found.source == "measured" else "the estimate"
    if shapes:
        advice = "" if result.shapes_source == "deployment" else " Give yours with --shapes."
        say(f"Times are by {basis}, at {shapes[0]}{' and so on' * (len(shapes) > 1)}.{advice}")
    if found.low < found.high and result.quantized:
        say(f"The real speed-up is likely to be between {figure(found.low, 2)}x and {figure(found.high, 2)}x.")
    if found.gpu_is_assumed:
        say(f"The {found.gpu} is assumed. Name your GPU with --gpu.")
    if found.changed_in:
        say(f"Before TensorRT {found.changed_in}, the best format and placement differ. Name yours with --tensorrt.")


def _next_command(result: "QuantizeResult") -> str | None:
    from qdqtool.targets.table import TARGETS

    if result.refusals:
        return None
    if result.is_poor and result.quantized and result.calibration == "data":
        return repeated_command(**{"min_score": 98} if result.score else {"min_sqnr": 25})
    if not TARGETS[result.target].builds_engine:
        return None
    if result.coverage and result.estimate and result.estimate.speedup < WORTHWHILE and result.calibration == "data":
        return repeated_command(format="fp16", output=None, recipe=None, plan=None, save_plan=None, high_precision=None)
    return command_line("build", result.output)


def _show_details(result: "QuantizeResult") -> None:
    if result.quantized:
        say()
        rows = [(g.op, len(g.nodes), g.precision, g.reason) for g in result.quantized]
        table(["quantized", ">nodes", "as", "why"], rows)
    if result.steps:
        paragraph("Fitted: " + ", ".join(f"{step} ({count})" for step, count in result.steps.items()))
    if result.remedies:
        say()
        table(["remedy", ">layers", ">gain", ">time"], map(_remedy_cells, result.remedies))
    _show_reasons("Left in float", result.left_in_float)
    _show_reasons("Kept in FP32", result.kept_in_fp32)
    say()
    bits = covered_bits(group.precision for group in result.quantized)
    say(f"Multiply-adds in {bits}: {percent(result.coverage)}", "bold")
    show_estimate(result.estimate)
    show_score(result.score, result.score_reason)
    say(f"The model is of opset {result.opset}, and what is not quantized computes in {result.high_precision}.")


def _remedy_cells(used: "RemedyUsed") -> tuple[object, ...]:
    time = "" if used.time_percent is None else f"{used.time_percent or 0:+.1f}%"
    return used.remedy, len(used.nodes), f"~{used.gain_db:.1f} dB" if math.isfinite(used.gain_db) else "", time


def _show_reasons(title: str, groups: Sequence["NodeGroup"]) -> None:
    if groups:
        say()
        rows = [(_first_ops(g.op), len(g.nodes), f"{g.reason}\n{quoted(g.nodes, 1)}") for g in groups]
        table([title.lower(), ">nodes", "why"], rows)


def _first_ops(ops: str) -> str:
    """Few enough to leave room for the reason."""
    names = ops.split(", ")
    return ops if len(names) <= 2 else f"{names[0]}, {names[1]}, ..."


@click.command("quantize", cls=Subcommand, show=show_quantized, example=_EXAMPLE)
@click.argument("model", type=options.FILE)
@options.data("Calibration data: arrays, images, text, audio or Polygraphy JSON.")
@options.output("The quantized model.  [default: MODEL.FORMAT.onnx]")
@options.min_sqnr("Find the fastest model whose worst output keeps this signal-to-noise ratio; exit 1 if none does.")
@options.min_score("Find the fastest model that keeps this score (see --metric); exit 1 if none does.")
@click.option(
    "--validation-data", type=options.FILE, metavar="DATA", help="Check the result on this, not on a part of -d."
)
@click.option("--budget", type=float, metavar="SECONDS", help="End the search after this long, with the best so far.")
@click.option("--plan", type=options.FILE, metavar="FILE", help="Apply a saved plan, which you may have edited.")
@click.option("--save-plan", type=options.FILE, metavar="FILE", help="Save every decision, with its reason, as JSON.")
@settings()
@options.measured()
@options.custom_op_library()
def command(**arguments: Any) -> "QuantizeResult":
    """Write a Q/DQ model.

    Without -d or --stats, it uses the MODEL.stats.npz that calibrate left, or else quantizes the weights alone.
    An INT8 Q/DQ model is rewritten to FP8 by --format fp8, and to symmetric INT8 if TensorRT would refuse it.
    """
    from qdqtool.workflows.quantize import quantize

    return quantize(**options.take_data_options(arguments))
