import json
from dataclasses import dataclass
from importlib import import_module
from pkgutil import walk_packages

import pytest
from click.testing import CliRunner
from hypothesis import settings

import qdqtool
from qdqtool.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# qdqtool loads its modules on first use. One that loaded while a test had patched a name would keep the patch.
for module in walk_packages(qdqtool.__path__, "qdqtool."):
    if module.name != "qdqtool.__main__":
        import_module(module.name)


@dataclass
class Run:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli():
    """Runs the command line in this process, and checks its exit status."""

    def run(*arguments, expect=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == expect, result.stdout + result.stderr
        return Run(result.exit_code, result.stdout, result.stderr)

    return run
