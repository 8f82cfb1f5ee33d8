"""`pytest --loadguard`: guard the test run, and list the repairs that each test needed."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

import loadguard
from loadguard.cli import children
from loadguard.cli.repairs import Repairs
from loadguard.report import describe, printable

OUTSIDE_TESTS = "(while importing tests)"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("loadguard")
    group.addoption("--loadguard", action="store_true", help="install loadguard strictly and list its repairs per test")
    group.addoption(
        "--loadguard-fail-on-repair", action="store_true", help="as --loadguard, and fail tests that needed a repair"
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _start(early_config, early_config.known_args_namespace)  # this early because a conftest.py may load a model


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.option)  # for when a conftest.py's `pytest_plugins` named this module


def _start(config: pytest.Config, options: Any) -> None:
    wanted = options.loadguard or options.loadguard_fail_on_repair
    if not wanted or config.pluginmanager.has_plugin("loadguard-session"):
        return
    try:
        loadguard.install(strict=True)
    except (loadguard.LoadError, ValueError) as error:
        raise pytest.UsageError(f"loadguard: {error}") from error
    session = _Session(options.loadguard_fail_on_repair)
    config.add_cleanup(loadguard.uninstall)
    config.add_cleanup(session.repairs.close)
    config.add_cleanup(children.pass_on(strict=True, verbose=False))
    config.pluginmanager.register(session, "loadguard-session")


class _Session:
    def __init__(self, fail_on_repair: bool) -> None:
        self.fail_on_repair = fail_on_repair
        self.by_test: dict[str, list[str]] = {}
        self.repairs = Repairs()

    def take_repairs(self) -> list[str]:
        return describe(self.repairs.take())

    def pytest_collection_finish(self) -> None:
        if lines := self.take_repairs():
            self.by_test[OUTSIDE_TESTS] = lines

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report = (yield).get_result()
        # On the report, because that is what pytest-xdist carries from its workers.
        report.loadguard_repairs = self.take_repairs()
        report.loadguard_import_repairs = self.by_test.get(OUTSIDE_TESTS)
        if report.loadguard_repairs and self.fail_on_repair and report.passed:
            report.outcome = "failed"
            report.longrepr = "\n".join(["loadguard had to repair a load:", *report.loadguard_repairs])

    def pytest_runtest_logreport(self, report: Any) -> None:
        if lines := getattr(report, "loadguard_import_repairs", None):
            self.by_test[OUTSIDE_TESTS] = lines
        if lines := getattr(report, "loadguard_repairs", None):
            self.by_test.setdefault(report.nodeid, []).extend(lines)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.fail_on_repair and self.by_test and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("loadguard")
        for test, lines in self.by_test.items():
            terminalreporter.line(printable(test))
            for line in lines:
                terminalreporter.line(f"  {line}")
        if not self.by_test:
            terminalreporter.line("no load needed a repair")
        elif self.fail_on_repair:
            terminalreporter.line("failed: --loadguard-fail-on-repair is set", red=True)
