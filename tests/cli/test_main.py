import pytest

from loadguard.cli import check
from loadguard.cli.main import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    assert f"usage: loadguard {command}" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [(), ("nothing",), ("verify",), ("check", "--fail")])
def test_bad_usage_exits_with_2(cli, arguments):
    with pytest.raises(SystemExit, match="2"):
        cli(*arguments)


def test_an_unforeseen_error_is_one_line_unless_its_traceback_is_wanted(cli, monkeypatch):
    monkeypatch.setattr(check, "main", lambda arguments: {}["lost"])
    assert cli("check") == (2, "", "loadguard check: KeyError: 'lost'\n")
    with pytest.raises(KeyError):
        cli("check", "--traceback")


def test_a_name_that_the_terminal_cannot_encode_is_escaped(python, tmp_path):
    (tmp_path / "caf\xe9.txt").write_text("transformers==4.57.6")
    outcome = python("-m", "loadguard", "check", "caf\xe9.txt", PYTHONIOENCODING="ascii")
    assert outcome.status == 0 and "caf\\xe9.txt:1" in outcome.out
