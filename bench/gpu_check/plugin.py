"""A pytest plugin that tells the parent process of each test, and skips those that have run."""

import re

import pytest

from bench import isolated

# A package that is not installed, or the C++ extension, which a bare checkout lacks.
MISSING = re.compile(
    r"Error: .*(?:No module named '(?!fastflow|tests|bench)([\w.]+)'|'(?:fastflow\.)?(_cpu)')"
)
GPU_ERROR = re.compile(r"CUDA error|CUDA_ERROR|\[CUDA\]")

reports = []


def _tell(name, report):
    text = report.longreprtext
    missing = report.failed and MISSING.search(text)
    found = {"outcome": "missing" if missing else report.outcome}
    if text:
        found["output"] = missing[missing.lastindex] if missing else text
        found["output"] = found["output"][-isolated.OUTPUT_CHARACTERS :]
    isolated.tell(test=name, found=found, step=None)


def pytest_collectreport(report):
    if not report.passed:
        _tell(report.nodeid, report)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if isolated.wanted(item.nodeid)]


def pytest_runtest_logreport(report):
    reports.append(report)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    isolated.tell(step=item.nodeid)
    reports.clear()
    result = yield
    worst = max(reports, key=lambda report: (report.failed, report.skipped))
    _tell(item.nodeid, worst)
    # After an error on the GPU, every later call of this process would fail too.
    if worst.failed and GPU_ERROR.search(worst.longreprtext):
        item.session.shouldstop = "the GPU reported an error"
        isolated.tell(stopped=True)
    return result


def pytest_sessionfinish(exitstatus):
    # Otherwise pytest itself has failed, as with a conftest.py that it cannot load.
    isolated.tell(
        finished=exitstatus not in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR)
    )
