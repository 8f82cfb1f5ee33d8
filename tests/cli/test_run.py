import multiprocessing
import sys
import textwrap

import pytest

RUN = ("-m", "loadguard", "run")
IS_GUARDED = "'skipped' not in __import__('loadguard').status().values()"

SURROUNDINGS = """
import atexit, os, pickle, sys
class Kept: pass
def typed(x: int): pass
atexit.register(lambda: print(len(pickle.dumps(Kept())) > 0))
print(__name__, __file__, sys.argv, sys.path[0], typed.__annotations__)
sys.exit(7)
"""


@pytest.fixture
def program(tmp_path):
    def write(source, name="program.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
        return name

    return write


@pytest.mark.parametrize("target", [("app/main.py",), ("-m", "app.main")])
def test_the_program_sees_what_python_would_give_it(python, program, target):
    program(SURROUNDINGS, "app/main.py")
    arguments = (*target, "--help", "-m", "--strict", "--", "two words")
    expected = python(*arguments)
    assert expected.status == 7
    assert python(*RUN, *arguments) == expected


def test_runs_a_folder_that_has_a_main(python, program):
    program(f"print({IS_GUARDED})", "app/__main__.py")
    assert python(*RUN, "app").out == "True\n"


def test_the_programs_error_is_its_own(python, program):
    outcome = python(*RUN, program("raise ValueError('mine')"))
    assert outcome.status == 1
    assert 'program.py", line 1' in outcome.err and outcome.err.endswith("ValueError: mine\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((), "name a script"), (("gone.py",), "gone.py: No such file"), (("-m", "gone"), "no module named gone")],
)
def test_a_missing_program_is_bad_usage(python, arguments, message):
    outcome = python(*RUN, *arguments)
    assert outcome.status == 2 and message in outcome.err and "Traceback" not in outcome.err


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_children_and_their_children_are_guarded(python, program, method):
    script = program(f"""
        import multiprocessing
        GUARDED_ON_IMPORT = {IS_GUARDED}
        def descend(depth):
            print(GUARDED_ON_IMPORT, flush=True)
            if depth:
                child = multiprocessing.get_context({method!r}).Process(target=descend, args=(depth - 1,))
                child.start()
                child.join()
        if __name__ == "__main__":
            descend(2)
        """)
    assert python(*RUN, script).out.split() == ["True"] * 3
    assert python(script).out.split() == ["False"] * 3


def test_verbose_prints_the_repairs(python, program):
    script = program("""
        from loadguard.report import Finding, log_repairs
        log_repairs([Finding("restored", "mask", "computed again")])
        """)
    assert python(*RUN, script).err == ""
    assert python(*RUN, "-v", script).err == "loadguard: mask: computed again\n"


def test_a_fault_is_repaired_in_an_unchanged_program(python, program):
    pytest.importorskip("torch")
    script = program("""
        import torch
        with torch.device("meta"):
            model = torch.nn.Module()
            model.register_buffer("steps", torch.arange(5, 8), persistent=False)
        print(model.to_empty(device="cpu").steps.tolist())
        """)
    outcome = python(*RUN, "--verbose", script)
    assert outcome.out == "[5, 6, 7]\n" and "steps" in outcome.err


def test_every_rank_of_torchrun_is_guarded(python, program, tmp_path):
    pytest.importorskip("torch")
    script = program(f"import os, sys; open(os.environ['RANK'], 'w').write(str([{IS_GUARDED}, *sys.argv[1:]]))")
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    outcome = python(*RUN, *launcher, script, "-x")
    assert outcome.status == 0, outcome.err
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["[True, '-x']"] * 2


CHILD = repr([sys.executable, "-c", f"print({IS_GUARDED})"])


def test_a_new_interpreter_is_guarded_whatever_environment_it_is_given(python, program):
    script = program(f"""
        import os, shlex, subprocess, sys
        root = os.path.dirname(__import__("loadguard").__path__[0])
        subprocess.run({CHILD})
        os.system(shlex.join({CHILD}))
        subprocess.run({CHILD}, env={{"PYTHONPATH": root}})
        subprocess.run(shlex.join({CHILD}), shell=True, env=os.environ | {{"PYTHONPATH": root}})
        os.environ["PYTHONPATH"] = root
        subprocess.run({CHILD})
        """)
    assert python(*RUN, script).out.split() == ["True"] * 5


def test_another_program_gets_the_environment_that_it_is_given(python, program):
    script = program("import shutil, subprocess; subprocess.run([shutil.which('env')], env={'A': '1'})")
    assert python(*RUN, script).out == "A=1\n"


def test_joblibs_workers_are_guarded(python, program):
    pytest.importorskip("joblib")
    script = program(f"import joblib; print(joblib.Parallel(2)([joblib.delayed(lambda: {IS_GUARDED})()]))")
    assert python(*RUN, script).out == "[True]\n"


def test_a_childs_own_sitecustomize_and_path_are_as_without_loadguard(python, program, tmp_path):
    program("print('customised')", "own/sitecustomize.py")
    script = program("""
        import os, subprocess, sys
        os.environ["PYTHONPATH"] += os.pathsep + "own"
        subprocess.run([sys.executable, "-c", "import sys, sitecustomize; print(sys.path, sitecustomize)"])
        """)
    expected = python(script)
    assert expected.out.startswith("customised\n") and python(*RUN, script) == expected


def test_a_child_without_loadguard_starts_as_usual(python, program):
    script = program("""
        import subprocess, sys, venv
        venv.create("bare", symlinks=True)
        subprocess.run(["bare/bin/python", "-c", "import sys; print('loadguard' in sys.modules)"], env={})
        """)
    assert python(*RUN, script) == (0, "False\n", "")


def test_a_child_prints_each_repair_once(python, program):
    program("from loadguard.report import *; log_repairs([Finding('restored', 'mask', 'again')])", "child.py")
    script = program("""
        import subprocess, sys
        subprocess.run([sys.executable, "child.py"])
        subprocess.run([sys.executable, "-m", "loadguard", "run", "-v", "child.py"])
        """)
    assert python(*RUN, "-v", script).err == "loadguard: mask: again\n" * 2
