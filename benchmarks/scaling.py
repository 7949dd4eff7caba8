"""How `quantize -d` grows with ten times the batches, and with ten times the layers, also under a goal."""

import argparse
import sys
import tempfile
from pathlib import Path

from processes import QDQTOOL, measure, print_table

WIDTH = 32


def write_chain(folder: Path, nodes: int) -> None:
    """Residual blocks of MatMul, bias, Relu and Add, with a few batches."""
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    random = np.random.default_rng(0)
    body, weights = [], []
    for n in range(nodes // 4):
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
    ends = [[helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, ["batch", WIDTH])] for n in (0, nodes // 4)]
    graph = helper.make_graph(body, "chain", *ends, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "model.onnx"
    )
    np.savez(folder / "calib.npz", x0=random.normal(size=(32, WIDTH)).astype(np.float32))


def row(name: str, runs: list[tuple[Path, Path]], output: Path) -> list[object]:
    small, large = (measure(*QDQTOOL, "quantize", model, "-d", data, "-o", output) for model, data in runs)
    return [
        name,
        f"{small.seconds:.1f} -> {large.seconds:.1f} ({large.seconds / small.seconds:.1f}x)",
        f"{small.peak_gb:.2f} -> {large.peak_gb:.2f} ({large.peak_gb / small.peak_gb:.2f}x)",
    ]


def repeated(data: Path, folder: Path, times: int) -> Path:
    folder.mkdir()
    for number, file in enumerate(sorted(data.glob("*.npz")) * times):
        (folder / f"batch_{number}.npz").symlink_to(file.resolve())
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, nargs="?", help="model.onnx and calib/, for the row on batches")
    parser.add_argument("--write-chain", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write_chain:
        write_chain(Path(arguments.write_chain[0]), int(arguments.write_chain[1]))
        return
    with tempfile.TemporaryDirectory() as name:
        scratch, rows, chains = Path(name), [], []
        if (workload := arguments.workload) is not None:
            folders = [workload / "calib", repeated(workload / "calib", scratch / "tenfold", 10)]
            runs = [(workload / "model.onnx", data) for data in folders]
            rows.append(row(f"ten times the batches ({workload.name})", runs, scratch / "out.onnx"))
        for nodes in (2_000, 20_000):
            (folder := scratch / str(nodes)).mkdir()
            measure(sys.executable, __file__, "--write-chain", folder, nodes)  # keeps this process small
            chains.append((folder / "model.onnx", folder / "calib.npz"))
        rows.append(row("2,000 -> 20,000 nodes", chains, scratch / "out.onnx"))
    print_table(["change", "seconds", "peak GB"], rows)


if __name__ == "__main__":
    main()
