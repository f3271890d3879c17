"""A pytest plugin that puts another build of csrc/cpu in the place of `fastflow._cpu`.

`make test-sanitized` and `make test-neon` use it. It has to act before anything imports fastflow.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from tests.builds.emulated import Emulated

NAME = "fastflow._cpu"


def pytest_addoption(parser):
    parser.addoption("--extension", type=Path, help="a build of the extension")
    parser.addoption("--emulated", help="the command that runs a build of tests/builds/main.cpp")


def pytest_load_initial_conftests(early_config):
    options = early_config.known_args_namespace
    assert NAME not in sys.modules, "the installed extension is already loaded"
    if options.emulated:
        sys.modules[NAME] = Emulated(options.emulated.split())
    else:
        spec = spec_from_file_location(NAME, options.extension)
        sys.modules[NAME] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[NAME])


def pytest_terminal_summary(terminalreporter):
    terminalreporter.line(f"instruction sets: {', '.join(sys.modules[NAME].instruction_sets())}")
