"""Trouble with the machine is never reported as a bug, or as a failed gate."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import pytest

import qdqtool
from calib_formats.files import write_atomically
from qdqtool.errors import InputError
from qdqtool.runtimes import starvation
from qdqtool.runtimes.engine import BuildError
from qdqtool.runtimes.ort_install import import_onnxruntime
from tests.support.graphs import C, Net, convnet, mlp, save
from tests.support.rtx import build_with_rtx

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and FIFOs")

GATED = """
import sys, types
from qdqtool.cli import terminal
from qdqtool.cli.command import Subcommand
from qdqtool.cli.main import main
from qdqtool.notices import warn

def callback():
    warn("\\u5c64")
    return types.SimpleNamespace(passed=sys.argv[1] == "passes")

command = Subcommand("gated", show=lambda result: terminal.say("\\u5c64 x"), example="", callback=callback)
main.get_command = lambda ctx, name: command
main(sys.argv[1:])
"""


def launch(*arguments, **streams):
    """A subcommand that imports nothing heavy, and passes its gate if it is called `passes`."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    return subprocess.run([sys.executable, "-c", GATED, *arguments], text=True, **streams)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture
def full():
    descriptor = os.open("/dev/full", os.O_WRONLY)
    yield descriptor
    os.close(descriptor)


@pytest.fixture
def files(tmp_path):
    net, model = mlp()
    return save(tmp_path, model, net.batches(2))


@linux
@pytest.mark.parametrize(("word", "status"), [("passes", 141), ("fails", 1), ("--help", 141)])
def test_a_closed_pipe_gives_1_only_if_the_gate_failed(closed_pipe, word, status):
    done = launch(word, stdout=closed_pipe)
    assert (done.returncode, "Error" in done.stderr) == (status, False)


@linux
@pytest.mark.parametrize("words", [["passes"], ["passes", "--help"], ["passes", "--json", "--unknown"]])
def test_a_full_stdout(full, words):
    done = launch(*words, stdout=full)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)


@linux
@pytest.mark.parametrize(("words", "status"), [(["passes"], 0), (["passes", "--unknown"], 2)])
def test_a_full_stderr_changes_no_status(full, words, status):
    assert launch(*words, stderr=full).returncode == status


@pytest.mark.parametrize(("code", "status"), [(errno.EPIPE, 141), (errno.ENOSPC, 2)])
def test_a_list_that_cannot_be_printed_is_no_bug(cli, files, monkeypatch, code, status):
    def fail(message):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("click.echo", fail)
    assert "Traceback" not in cli("exclude", files[0], "--op", "MatMul", expect=status).stderr


def test_a_narrow_code_page_gets_escapes():
    done = launch("passes", env=os.environ | {"PYTHONIOENCODING": "cp1252:strict"})
    assert (done.returncode, done.stdout) == (0, "\\u5c64 x\n")


@linux
def test_no_output_replaces_a_fifo(cli, files, tmp_path):
    (model, data), sink = files, tmp_path / "sink"
    os.mkfifo(sink)
    for flag in ("-o", "--save-plan"):
        stderr = cli("quantize", model, "-d", data, flag, sink, expect=2).stderr
        assert "not a regular file" in stderr
        assert "Calibrating" not in stderr
    with pytest.raises(OSError, match="not a regular file"):
        write_atomically(sink, "text")
    assert stat.S_ISFIFO(sink.stat().st_mode)


def test_a_batch_too_large_for_memory(cli, tmp_path):
    net = Net()
    x = net.input(1, C)
    huge = net.Expand(
        x, net.Add(net.Cast(net.ReduceMin(net.Abs(x), keepdims=0), to=onnx.TensorProto.INT64), [2**45, C])
    )
    model, data = save(tmp_path, net.model(net.MatMul(huge, net.weight(C, C))), net.batches(1))
    assert "not enough memory" in cli("calibrate", model, "-d", data, "--json", expect=2).json["error"]


def test_a_python_caller_gets_an_input_error_for_a_lack_of_memory():
    with pytest.raises(InputError, match="not enough memory"):
        qdqtool.calibrate(mlp()[1], ({"x": np.zeros((2**45, 16, C), np.float32)} for _ in range(1)))


def test_a_builder_is_not_blamed_for_a_full_disk_or_for_memory(monkeypatch):
    def crash():
        with starvation.unless_starved():
            raise BuildError.from_crash(-9, "")

    with pytest.raises(BuildError):
        crash()
    monkeypatch.setattr(starvation, "_out_of_memory_kills", iter([3, 4, 4]).__next__)
    with pytest.raises(MemoryError):
        crash()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=4096))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        crash()


@pytest.mark.parametrize("content", ["", "raise AttributeError('_ARRAY_API not found')"])
def test_a_broken_onnxruntime(cli, files, tmp_path, monkeypatch, content):
    import_onnxruntime()
    (tmp_path / "site/onnxruntime").mkdir(parents=True)
    (tmp_path / "site/onnxruntime/__init__.py").write_text(content)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "onnxruntime")
    assert "--force-reinstall" in cli("calibrate", files[0], "-d", files[1], expect=3).stderr


@pytest.mark.parametrize(("chosen", "expected"), [(None, ("1", ["off"])), ("0", ("0", []))])
def test_telemetry_is_off_unless_the_user_chose(monkeypatch, chosen, expected):
    module, calls = ModuleType("onnxruntime"), []
    vars(module).update(InferenceSession=None, disable_telemetry_events=lambda: calls.append("off"))
    monkeypatch.setitem(sys.modules, "onnxruntime", module)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", chosen or "")
    if chosen is None:
        monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    import_onnxruntime()
    assert (os.environ["ORT_DISABLE_TELEMETRY"], calls) == expected


@pytest.mark.parametrize(
    "flags", ["--opset 99", "--opset 18", "--opset 20 --format int4", "--opset 21 --high-precision bf16"]
)
def test_a_bad_opset_is_refused_before_any_work(cli, tmp_path, flags):
    net, proto = convnet()
    model, data = save(tmp_path, proto, net.batches(1))
    stderr = cli("quantize", model, "-d", data, *flags.split(), expect=2).stderr
    assert "opset" in stderr
    assert "Calibrating" not in stderr


def test_a_model_from_random_data_says_so_for_good(cli, files, tmp_path, caplog):
    model, data = files
    random, rewritten, real = (tmp_path / f"{name}.onnx" for name in ("random", "rewritten", "real"))
    cli("quantize", model, "--random-data", "-o", random)
    cli("quantize", random, "--format", "fp8", "-o", rewritten)
    cli("quantize", model, "-d", data, "-o", real)
    marked = [
        "random data" in json.dumps(cli("inspect", path, "--json").json["warnings"])
        for path in (random, rewritten, real)
    ]
    assert marked == [True, True, False]
    caplog.clear()
    build_with_rtx(random)
    assert "random data" in caplog.text
