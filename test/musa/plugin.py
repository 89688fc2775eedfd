"""Sends the MUSA tests to a second pytest process, where the emulated card is installed.

A process has one accelerator, so the card would take CUDA's place in this one. Where torch_musa can
be imported, real or not, the tests run in place.
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import zlib

import pytest

from . import installation
from .compiling import BuildError

_PIPES = "GPUOPS_TEST_PIPES"


def register(config):
    if importlib.util.find_spec("torch_musa") is None:
        if not installation.why_unavailable():
            config.pluginmanager.register(_Delegator(config))
        return
    if importlib.util.find_spec("torch_musa.emulator"):
        config.pluginmanager.register(_DeviceKeeper())
    if pipes := os.environ.pop(_PIPES, None):
        config.pluginmanager.register(_Server(config, *map(int, pipes.split())))


def _needs_musa(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    kinds = [parameters.get("device"), parameters.get("gpu")]
    return "musa" in [*kinds, *getattr(item, "fixturenames", [])]


class _DeviceKeeper:
    """Gives each test a healthy device, and fails a test that leaves it damaged."""

    def __init__(self):
        self._emulator = importlib.import_module("torch_musa.emulator")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        # Threads run in another order in each test, and in the same order when it is repeated.
        self._emulator.reset(seed=zlib.crc32(item.nodeid.encode()))
        result = yield
        self._emulator.check()
        return result


class _Server:
    """Reads the names of tests, one a line, and answers each with a line of its reports."""

    def __init__(self, config, requests, answers):
        self._config, self._reports = config, []
        self._requests, self._answers = os.fdopen(requests), os.fdopen(answers, "w")
        for pipe in (requests, answers):
            os.set_inheritable(pipe, False)

    def pytest_runtest_logreport(self, report):
        hook = self._config.hook
        self._reports.append(hook.pytest_report_to_serializable(config=self._config, report=report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        print("[]", file=self._answers, flush=True)
        for request in self._requests:
            self._reports = []
            self._config.hook.pytest_runtest_protocol(
                item=items[json.loads(request)], nextitem=None
            )
            print(json.dumps(self._reports, default=str), file=self._answers, flush=True)
        os._exit(0)  # summaries, reports and the cache are for the first process to write


class _ServerError(Exception):
    pass


class _Connection:
    def __init__(self, config):
        variables = installation.environment()
        their_input, requests = os.pipe()
        answers, their_output = os.pipe()
        self._requests, self._answers = os.fdopen(requests, "wb", 0), os.fdopen(answers)
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        arguments = [*map(str, config.invocation_params.args)]
        arguments += ["-n0"] * config.pluginmanager.hasplugin("xdist")
        # pytest empties a folder named by --basetemp, so the two must not share one.
        arguments += [f"--basetemp={config.option.basetemp}-musa"] * bool(config.option.basetemp)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "pytest", *arguments],
            cwd=config.invocation_params.dir,
            env=variables | {_PIPES: f"{their_input} {their_output}"},
            pass_fds=(their_input, their_output),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        os.close(their_input)
        os.close(their_output)
        self._receive()

    def run(self, item):
        self._log.seek(0)
        self._log.truncate()
        self._requests.write(json.dumps(item.nodeid).encode() + b"\n")
        return self._receive()

    def _receive(self):
        if line := self._answers.readline():
            return json.loads(line)
        status = self._process.wait()
        self._log.seek(0)
        log = self._log.read()
        self.close()
        if status == -signal.SIGVTALRM:
            raise _ServerError("a kernel on the emulated card did not finish")
        raise _ServerError(f"the emulated card's process ended with status {status}:\n{log}")

    def close(self):
        for file in (self._requests, self._answers, self._log):
            file.close()
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()


class _Delegator:
    def __init__(self, config):
        self._config, self._connection, self._failed_to_start = config, None, False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not _needs_musa(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._reports_of(item):
            item.ihook.pytest_runtest_logreport(report=report)
        # The test before this one kept the fixtures that they share.
        item.session._setupstate.teardown_exact(nextitem)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _reports_of(self, item):
        if self._failed_to_start:
            return _failure(item, "the emulated card did not start: see the first such failure")
        try:
            self._connection = self._connection or _Connection(self._config)
            reports = self._connection.run(item)
        except (BuildError, _ServerError) as error:
            # After a crash, the next test gets a new process.
            self._failed_to_start, self._connection = self._connection is None, None
            return _failure(item, str(error))
        load = self._config.hook.pytest_report_from_serializable
        return [_with_tuples(load(config=self._config, data=report)) for report in reports]

    def pytest_unconfigure(self):
        if self._connection:
            self._connection.close()


def _failure(item, message):
    return [
        pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call"),
        pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "teardown"),
    ]


def _with_tuples(report):
    """JSON made lists of them, and pytest insists on a tuple as the reason for a skip."""
    report.location = tuple(report.location)
    if isinstance(report.longrepr, list):
        report.longrepr = tuple(report.longrepr)
    return report
