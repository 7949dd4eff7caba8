"""How `quantize -d` grows with ten times the batches, and with ten times the layers, also under a goal."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from processes import QDQTOOL, Usage, measure, print_table

WIDTH = 32
GOAL_DB = 6
"""How far above the default's SQNR the goal lies, so that it takes a search."""


def write_chain(folder: Path, layers: int) -> None:
    """Residual blocks of MatMul, bias, Relu and Add, with their data."""
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    random = np.random.default_rng(0)
    body, weights = [], []
    for n in range(layers):
        weights += [
            numpy_helper.from_array(random.normal(0, 0.002, shape).astype(np.float32), f"{name}{n}")
            for name, shape in (("w", (WIDTH, WIDTH)), ("b", WIDTH))
        ]
        body += [
            helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"product{n}"], f"matmul{n}"),
            helper.make_node("Add", [f"product{n}", f"b{n}"], [f"biased{n}"], f"bias{n}"),
            helper.make_node("Relu", [f"biased{n}"], [f"active{n}"], f"relu{n}"),
            helper.make_node("Add", [f"active{n}", f"x{n}"], [f"x{n + 1}"], f"skip{n}"),
        ]
    ends = [[helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, ["batch", WIDTH])] for n in (0, layers)]
    graph = helper.make_graph(body, "chain", *ends, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "model.onnx"
    )
    np.savez(folder / "calib.npz", x0=random.normal(size=(256, WIDTH)).astype(np.float32))


def row(name: str, small: Usage, large: Usage) -> list[object]:
    return [
        name,
        f"{small.seconds:.1f} -> {large.seconds:.1f} ({large.seconds / small.seconds:.1f}x)",
        f"{small.peak_gb:.2f} -> {large.peak_gb:.2f} ({large.peak_gb / small.peak_gb:.2f}x)",
    ]


def repeated(data: Path, folder: Path, times: int) -> Path:
    """Each round is rolled one place further along the last axis, since a plain copy of a sample is not run again."""
    import numpy as np

    folder.mkdir()
    for turn in range(times):
        for file in data.glob("*.npz"):
            np.savez(
                folder / f"{turn}_{file.name}", **{name: np.roll(a, turn, -1) for name, a in np.load(file).items()}
            )
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, nargs="?", help="model.onnx and calib/, for the row on batches")
    parser.add_argument("--layers", type=int, default=200, help="of the shorter chain (default: 200)")
    parser.add_argument("--write-chain", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write_chain:
        write_chain(arguments.write_chain, arguments.layers)
        return
    with tempfile.TemporaryDirectory() as name:
        scratch, rows, plain, searched = Path(name), [], [], []

        def quantize(model: Path, data: Path, *flags: object) -> Usage:
            return measure(*QDQTOOL, "quantize", model, "-d", data, "-o", scratch / "out.onnx", "--json", *flags)

        if (workload := arguments.workload) is not None:
            folders = [workload / "calib", repeated(workload / "calib", scratch / "tenfold", 10)]
            usages = (quantize(workload / "model.onnx", data) for data in folders)
            rows.append(row(f"ten times the batches ({workload.name})", *usages))
        for layers in (arguments.layers, 10 * arguments.layers):
            measure(sys.executable, __file__, "--write-chain", scratch, "--layers", layers)  # keeps this process small
            # In FP16, the long chain's own rounding would outweigh that of its layers.
            chain = scratch / "model.onnx", scratch / "calib.npz", "--high-precision", "fp32"
            plain.append(quantize(*chain))
            searched.append(quantize(*chain, "--min-sqnr", json.loads(plain[-1].stdout)["sqnr_db"] + GOAL_DB))
    rows += [row("ten times the layers", *plain), row("the same, with --min-sqnr", *searched)]
    print_table(["change", "seconds", "peak GB"], rows)


if __name__ == "__main__":
    main()
