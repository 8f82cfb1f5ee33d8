import pytest

TESTS = """
import logging.config, subprocess, sys
import loadguard
from loadguard.report import Finding, log_repairs

def test_guarded():
    assert "skipped" not in loadguard.status().values()
    child = "import loadguard; assert 'skipped' not in loadguard.status().values()"
    subprocess.run([sys.executable, "-c", child], check=True)

def test_silences_logging():
    logging.config.dictConfig({"version": 1})

def test_repaired():
    logging.disable()
    log_repairs([Finding("restored", "mask", "computed again")])
"""
REPAIR = "from loadguard.report import Finding, log_repairs\nlog_repairs([Finding('restored', 'table', 'rebuilt')])"


@pytest.fixture
def run_pytest(python, tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_it.py").write_text(TESTS)

    def call(*options, **variables):
        plugin = ("-p", "loadguard.cli.pytest_plugin")
        return python("-m", "pytest", "-q", *plugin, *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **variables)

    return call


def test_does_nothing_unless_asked(run_pytest):
    out = run_pytest().out
    assert "FAILED test_it.py::test_guarded" in out and "1 failed, 2 passed" in out
    assert "= loadguard =" not in out


def test_lists_the_repairs_of_each_test(run_pytest):
    outcome = run_pytest("--loadguard")
    assert outcome.status == 0
    assert "=\ntest_it.py::test_repaired\n  mask: computed again\n3 passed" in outcome.out


def test_fails_the_tests_that_needed_a_repair(run_pytest):
    outcome = run_pytest("--loadguard-fail-on-repair")
    assert outcome.status == 1
    assert "FAILED test_it.py::test_repaired" in outcome.out and "1 failed, 2 passed" in outcome.out


def test_a_repair_in_conftest_fails_the_run(run_pytest, tmp_path):
    (tmp_path / "conftest.py").write_text(REPAIR)
    outcome = run_pytest("--loadguard-fail-on-repair", "-k", "guarded")
    assert outcome.status == 1
    assert "(while importing tests)\n  table: rebuilt" in outcome.out and "1 passed" in outcome.out


def test_a_patch_that_does_not_fit_stops_the_run(run_pytest, tmp_path):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").write_text("__version__ = '5.0.0'")
    (tmp_path / "transformers/modeling_utils.py").touch()
    (tmp_path / "conftest.py").write_text("import transformers.modeling_utils")
    outcome = run_pytest("--loadguard")
    assert outcome.status != 0 and "the patch does not fit" in outcome.err


def test_a_bad_skip_list_is_a_usage_error(run_pytest):
    outcome = run_pytest("--loadguard", LOADGUARD_SKIP="typo")
    assert outcome.status == pytest.ExitCode.USAGE_ERROR and "unknown patch id 'typo'" in outcome.err
