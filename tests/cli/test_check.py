import sys
from pathlib import Path

import pytest

from loadguard.catalogue import LIBRARIES, PATCHES, Patch, Target
from loadguard.cli import files

PINS = "torch==2.13.0\ntransformers==4.57.6\n"
PINNED = [("torch", "2.13.0", "tested"), ("transformers", "4.57.6", "tested")]


@pytest.fixture
def check(cli):
    def call(content, *options, name="requirements.txt"):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("check", name, *options)

    return call


def rows(outcome):
    return [(row["name"], row["version"], row["status"]) for row in outcome.json["libraries"]]


def test_lists_the_faults_that_the_catalogue_gives_for_the_pins(check):
    outcome = check(PINS, "--json")
    expected = [patch.id for patch in PATCHES.values() if patch.affects({"torch": "2.13.0", "transformers": "4.57.6"})]
    assert outcome.status == 0
    assert rows(outcome) == PINNED
    assert expected and [row["patch"] for row in outcome.json["faults"]] == expected
    table = check(PINS).out
    assert "requirements.txt:2" in table and all(patch_id in table for patch_id in expected)


def test_a_fault_fails_when_asked_or_when_its_patch_is_off(check, monkeypatch):
    assert check(PINS, "--fail-on-fault").status == 1
    patch_id = check(PINS, "--json").json["faults"][0]["patch"]
    monkeypatch.setenv("LOADGUARD_SKIP", patch_id)
    outcome = check(PINS)
    assert outcome.status == 1
    assert f"no patch is on for {patch_id}" in outcome.out


def test_a_fault_is_uncovered_where_its_patch_has_no_target(check, monkeypatch):
    target = Target("transformers.nowhere", "function", "wrapper", versions=">=5")
    monkeypatch.setitem(PATCHES, "partial", Patch("partial", "a fault", {"transformers": ">=4.50"}, (target,)))
    assert [check(f"transformers=={version}").status for version in ("4.49.0", "4.57.6", "5.0.0")] == [0, 1, 0]


@pytest.mark.parametrize("version", ["4.0.0", "99.0"])
def test_an_untested_version_fails(check, version):
    outcome = check(f"transformers=={version}")
    assert outcome.status == 1
    assert f"transformers {version} is outside the tested range" in outcome.out


@pytest.mark.parametrize("pin", ["lightning==2.2.0", "pytorch-lightning>=2"])
def test_a_pin_of_lightning_fails_nothing(check, pin):
    assert check(f"torch==2.13.0\n{pin}").status == 0


def test_both_ends_of_the_tested_range_pass(check):
    library = LIBRARIES["transformers"]
    assert [check(f"transformers=={version}").status for version in (library.oldest, library.newest)] == [0, 0]


def test_a_library_that_no_fault_here_involves_is_left_out(check):
    assert check(PINS + "numpy\nrequests\n").status == 0
    assert "numpy is not pinned" in check("coremltools==9.0\nnumpy\n").out


@pytest.mark.parametrize(
    "content",
    [
        PINS.replace("\n", "\r\n").encode("utf-16"),
        PINS.encode("utf-8-sig"),
        ("# caf\xe9\n" + PINS).encode("cp1252"),
        "\n# pins\n\n  Torch == 2.13.0  # why\n\nTRANSFORMERS[torch,vision]==4.57.6",
        "torch==2.13.0 \\\n  --hash=sha256:aa \\\n  --hash=sha256:bb\n  # via x\ntransformers===4.57.6\n",
        "--extra-index-url https://example.invalid/cpu\n--pre\n-e .\n./vendored\n" + PINS,
        "torch==2.13.0 --config-settings=a=b\ntransformers>=4,==4.57.6\n",
        "torch>=2\ntransformers\n" + PINS,
        "torch @ https://example.invalid/torch-2.13.0-cp311-cp311-linux_x86_64.whl#sha256=aa\n"
        "https://example.invalid/transformers-4.57.6.tar.gz\n",
    ],
)
def test_reads_requirements_as_people_save_them(check, content):
    assert rows(check(content, "--json")) == PINNED


@pytest.mark.parametrize("line", ["torch==2.13.0+cpu", "https://example.invalid/torch-2.13.0%2Bcpu-py3-none-any.whl"])
def test_a_local_build_counts_as_its_release(check, line):
    assert rows(check(line + "\ntransformers==4.57.6", "--json"))[0] == ("torch", "2.13.0+cpu", "tested")


def test_a_pin_for_another_platform_is_shown_and_not_judged(check):
    outcome = check('transformers==3.0; python_version < "3"\ntransformers==4.57.6; python_version > "3"', "--json")
    assert outcome.status == 0
    assert rows(outcome) == [("transformers", "3.0", "other platform"), PINNED[1]]


@pytest.mark.parametrize(
    "line",
    [
        "transformers",
        "transformers~=4.57.0",
        "transformers==4.57.*",
        "transformers @ git+https://user:secret@example.invalid/t.git@main",
        "git+https://example.invalid/org/transformers.git@feature/x",
        "-e git+ssh://git@example.invalid/org/fork.git#egg=transformers",
        "https://example.invalid/org/transformers/archive/main.zip",
        "-e ../transformers[torch]",
    ],
)
def test_a_range_or_a_repository_is_not_pinned(check, line):
    outcome = check(line, "--json")
    assert (outcome.status, rows(outcome)) == (1, [("transformers", None, "not pinned")])
    assert "secret" not in outcome.out
    assert check(line, "--allow-unpinned").status == 0


def test_includes_are_relative_to_their_file_and_read_once(check):
    Path("deps").mkdir()
    for level in range(40):  # read without memory, this would be 2**40 files
        Path(f"deps/{level}.txt").write_text(f"-r {level + 1}.txt\n-c {level + 1}.txt\n")
    Path("deps/40.txt").write_text(PINS)
    assert rows(check("transformers>=4\n--requirement=deps/0.txt", "--json")) == PINNED


def test_several_files_are_one_environment(check):
    Path("constraints.txt").write_text(PINS)
    assert rows(check("torch\ntransformers>4", "constraints.txt", "--json")) == PINNED


TOML_FILES = {
    "pyproject.toml": """
        [project]
        dependencies = ["Torch==2.13.0", "transformers>=4"]
        [dependency-groups]
        ci = [{include-group = "pins"}]
        pins = ["transformers[torch]==4.57.6; extra == 'x'"]
        """,
    "poetry/pyproject.toml": """
        [tool.poetry.dependencies]
        python = "^3.10"
        torch = {version = "==2.13.0", source = "cpu"}
        [tool.poetry.group.ml.dependencies]
        transformers = "4.57.6"
        """,
    "uv.lock": """
        version = 1
        [[package]]
        name = "torch"
        version = "2.13.0"
        source = { registry = "https://example.invalid/simple" }
        resolution-markers = ["python_version < '3'", "python_version >= '3'"]
        [[package]]
        name = "transformers"
        version = "4.57.6"
        """,
    "poetry.lock": """
        [[package]]
        name = "torch"
        version = "2.13.0"
        markers = {main = "python_version >= '3'"}
        source = {type = "legacy", url = "https://example.invalid/cpu"}
        [[package]]
        name = "transformers"
        version = "4.57.6"
        """,
    "pylock.toml": """
        lock-version = "1.0"
        packages = [{name = "torch", version = "2.13.0"}, {name = "transformers", version = "4.57.6"}]
        """,
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", TOML_FILES)
def test_reads_project_and_lock_files(check, name, encoding):
    Path("poetry").mkdir()
    assert rows(check(TOML_FILES[name].replace("\n", "\r\n").encode(encoding), "--json", name=name)) == PINNED


def test_follows_the_requirements_file_of_a_setuptools_project(check):
    Path("base.txt").write_text(PINS)
    project = '[tool.setuptools.dynamic]\ndependencies = {file = ["base.txt"]}'
    assert rows(check(project, "--json", name="pyproject.toml")) == PINNED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("uv.lock", 'package = [{name = "transformers", version = "4.57.6", source = {git = "x"}}]'),
        ("poetry.lock", 'package = [{name = "transformers", version = "4.57.6", source = {type = "git"}}]'),
        ("pylock.toml", 'packages = [{name = "transformers", vcs = {type = "git"}}]'),
        ("pyproject.toml", 'tool.poetry.dependencies.transformers = "^4.57"'),
        ("pyproject.toml", 'project.dependencies = ["transformers"]\ntool.uv.sources.transformers = {git = "x"}'),
    ],
)
def test_toml_files_can_leave_a_library_unpinned(check, name, content):
    outcome = check(content, "--json", name=name)
    assert (outcome.status, {row[2] for row in rows(outcome)}) == (1, {"not pinned"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.txt", "# pins\ntorch=2.13.0", "r.txt:2: broken line 'torch=2.13.0'"),
        ("r.txt", "--requirment x.txt", "r.txt:1: broken line"),
        ("r.txt", "torch\n-r r.txt", "r.txt:2: include cycle: r.txt -> r.txt"),
        ("r.txt", "-r gone.txt", "r.txt:1: cannot include gone.txt: No such file"),
        ("r.txt", "-r https://example.invalid/r.txt", "r.txt:1: includes a URL"),
        ("r.txt", "to\x1b[2Jrch", "r.txt:1: broken line 'to\\x1b[2Jrch'"),
        ("pyproject.toml", '[project]\ndependencies = [\n"torch=2",\n]', "pyproject.toml:3: broken requirement"),
        ("pyproject.toml", "[project]\nname = ", "pyproject.toml: Invalid value"),
        ("pyproject.toml", "project = 3", "pyproject.toml: a table"),
        ("other.toml", "a = 1", "other.toml: this is not a pyproject.toml"),
        ("uv.lock", b"version = 1\n# caf\xe9\n", "uv.lock:2: this is not utf-8 text"),
    ],
)
def test_bad_input_is_named(check, name, content, message):
    outcome = check(content, name=name)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


def test_refuses_what_is_not_a_small_file(cli):
    with open("model.safetensors", "wb") as file:
        file.truncate(files.MAX_MEGABYTES * 2**20 + 1)
    for name, cause in (("model.safetensors", "larger than the limit"), (".", "a folder"), ("gone", "No such file")):
        outcome = cli("check", name)
        assert outcome.status == 2 and cause in outcome.err


def test_reads_the_installed_versions_without_importing_them(python):
    transformers = pytest.importorskip("transformers")
    outcome = python("-X", "importtime", "-m", "loadguard", "check", "--json")
    assert ("transformers", transformers.__version__) in [row[:2] for row in rows(outcome)]
    imported = {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}
    assert "loadguard.cli.check" in imported and imported.isdisjoint({"torch", "transformers", "numpy"})


ELSEWHERE = "sys_platform == 'none'"


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        (f'groups = ["main", "dev"]\nmarkers = {{dev = "{ELSEWHERE}"}}', "untested"),
        (f'groups = ["dev"]\nmarkers = {{dev = "{ELSEWHERE}"}}', "other platform"),
        ("marker = \"'gpu' in extras and 'train' in dependency_groups\"", "untested"),
        ("marker = \"'a' in extras and 'b' in extras and 'c' not in extras\"", "untested"),
        ("marker = \"extra == 'a' and extra == 'b' and extra != 'c'\"", "untested"),
        ("marker = \"'a' in extras and 'a' not in extras\"", "other platform"),
        (f"marker = \"'a' in extras and {ELSEWHERE}\"", "other platform"),
    ],
)
def test_a_locked_pin_applies_if_any_choice_of_extras_and_groups_needs_it(check, fields, status):
    outcome = check(f'[[package]]\nname = "torch"\nversion = "9.0.0"\n{fields}', "--json", name="poetry.lock")
    assert rows(outcome) == [("torch", "9.0.0", status)]


@pytest.mark.parametrize(
    ("python", "applies"),
    [
        *((each, True) for each in (">=3.10", "^3.9", "*", "3.*", "~=3.9", ">= 3.8, <4", "<3.9 || ~{0}", "<={0}")),
        *((each, False) for each in ("<3.10", "~3.9", "^2.7", ">=3.8 <3.10", "3.9.*", "~=3.9.1", "!={0}.*", ">{0}")),
    ],
)
def test_poetrys_python_key_says_where_a_pin_applies(check, python, applies):
    python = python.format("{}.{}".format(*sys.version_info))
    project = f'tool.poetry.dependencies.torch = {{version = "2.2.0", python = "{python}"}}'
    assert check(project, name="pyproject.toml").status == applies


@pytest.mark.parametrize("gap", [" " * 10**6, " \t" * 10**6, " \\\n" * 20000], ids=["spaces", "tabs", "continued"])
def test_a_long_run_of_spaces_is_one_space(check, gap):
    assert rows(check(f"torch{gap}==2.13.0\ntransformers==4.57.6{gap} # x", "--json")) == PINNED


def test_an_endless_line_is_refused(check):
    outcome = check("torch" + " a" * 10**6)
    assert outcome.status == 2 and "longer than the limit" in outcome.err
