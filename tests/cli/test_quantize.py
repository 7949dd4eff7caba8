"""What `quantize` prints: the verdict, the frontier and the next command, in twenty lines."""

import shlex

import pytest

from tests.support.graphs import C, Net, info, mlp, save
from tests.support.tower import DEPLOYED, tower

LARGE = ("--shapes", DEPLOYED)


@pytest.fixture
def run(cli, tmp_path):
    def quantize(built, *flags, expect=0):
        net, proto = built
        model, data = save(tmp_path, proto, net.batches())
        return cli("quantize", model, "-d", data, *flags, expect=expect)

    return quantize


def next_command(output):
    start, program, *arguments = shlex.split(output.splitlines()[-1])
    assert (start, program) == ("Next:", "qdqtool")
    return arguments


@pytest.mark.parametrize(
    ("built", "flags", "verdict"),
    [
        (tower(), LARGE, "Ship it if"),
        (tower(), (*LARGE, "--format", "auto", "--min-sqnr", 28), "Ship it: INT8 keeps --min-sqnr 28"),
        (tower(2), (*LARGE, "--min-sqnr", 55), "Nothing was quantized: FP16 is the fastest"),
        (tower(culprit=2), (*LARGE, "--effort", "fast"), "Do not ship it"),
        (mlp(), ("--effort", "fast"), "For speed, FP16 is the better choice"),
    ],
    ids=["no goal", "goal", "float wins", "poor", "no gain"],
)
def test_the_verdict_comes_first_and_all_takes_twenty_lines(run, built, flags, verdict):
    shown = run(built, *flags)
    assert shown.stdout.startswith(verdict)
    assert len((shown.stdout + shown.stderr).splitlines()) <= 20
    assert sum(line.lstrip().startswith("*") for line in shown.stdout.splitlines()) == 1
    assert next_command(shown.stdout)[0] == ("quantize" if verdict.startswith(("Do not", "For speed")) else "build")


def test_a_model_that_tensorrt_will_refuse_is_not_to_be_shipped_or_built(run):
    net = Net()
    shown = run((net, net.model(info(net.DFT(net.Unsqueeze(net.linear(net.input(4, C)), [2]), name="spectrum")))))
    assert shown.stdout.startswith('Do not ship it: TensorRT will refuse "spectrum"') and "Next:" not in shown.stdout


def test_the_tables_are_behind_verbose(run):
    short, long = (run(tower(2), "--effort", "fast", *flags).stdout for flags in ((), ("--verbose",)))
    assert "Multiply-adds in 8 bits" in long and "Multiply-adds" not in short
    assert short.splitlines()[0] == long.splitlines()[0]


@pytest.mark.parametrize(("flag", "value"), [("--gpu", "t4"), ("--target", "ort-cpu")])
def test_the_next_command_after_a_poor_result_keeps_the_platform_and_mends_it(cli, run, flag, value):
    arguments = next_command(run(tower(3, culprit=1), "--effort", "fast", flag, value).stdout)
    assert arguments[arguments.index(flag) + 1] == value
    assert cli(*arguments, "--json").json["sqnr_db"] >= 25


def test_the_next_command_after_no_gain_keeps_the_gpu_and_gives_fp16(cli, run):
    report = cli(*next_command(run(mlp(), "--effort", "fast", "--gpu", "t4").stdout), "--json").json
    assert (report["format"], report["estimate"]["gpu"]) == ("fp16", "t4")


def test_a_missed_goal_on_a_cpu_advises_no_format_that_it_refuses(run):
    shown = run(mlp(), "--target", "ort-cpu", "--min-sqnr", 400, expect=1)
    assert "was not reached" in shown.stderr and "fp16" not in shown.stderr.lower()
