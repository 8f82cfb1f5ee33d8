"""Write the table of names that transformers has removed, from a folder with one wheel of each minor release.

python benchmarks/legacy_names.py WHEELS
"""

import ast
import json
import re
import sys
import zipfile
from pathlib import Path

from packaging.version import Version

TABLE = Path(__file__).parents[1] / "loadguard/patches/legacy/removed_names.json"
MODEL_FILE = re.compile(r"transformers/models/(?!deprecated)\w+/(modeling|configuration)_(?!tf_|flax_)\w+\.py")
SHARED_FILE = re.compile(r"transformers/((utils|generation|onnx)/\w+|integrations/(__init__|deepspeed)|\w+)\.py")
NOT_FOR_MODELS = re.compile(r"dummy_|_pb2|convert_|testing_|trainer|training_|tf_|_tf\b|flax|keras|__main__|utils/fx")
# Names of these forms are known without a table.
BY_FORM = re.compile(r"(TF|Flax)[A-Z].*|(TF|FLAX)_.*|load_tf_weights_.*|.*(_DOCSTRING|_ARCHIVE_(LIST|MAP))")


def bound_names(statements):
    """(name, whether it is a class or function) for what a module defines, or imports from its own package."""
    for node in statements:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name, True
        elif isinstance(node, ast.ImportFrom):
            yield from ((name, not name.isupper()) for name in (a.asname or a.name for a in node.names) if node.level)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = getattr(node, "targets", None) or [node.target]
            yield from ((t.id, False) for t in targets if isinstance(t, ast.Name) and not t.id.startswith("_"))
        else:
            for part in ("body", "orelse"):
                yield from bound_names(getattr(node, part, ()))


def names_in(wheel):
    found = {}
    with zipfile.ZipFile(wheel) as archive:
        for file in archive.namelist():
            module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            if MODEL_FILE.fullmatch(file):
                defined = re.findall(r"^(?:class|def) (\w+)", archive.read(file).decode(), re.M)
                found[module] = dict.fromkeys(defined, True)
            elif SHARED_FILE.fullmatch(file) and not NOT_FOR_MODELS.search(file):
                found[module] = dict(bound_names(ast.parse(archive.read(file)).body))
    auto = found["transformers.models.auto.modeling_auto"]
    found["transformers"].update({name: True for name in auto if name.startswith("AutoModel")})
    return found


def main(folder):
    wheels = sorted((Version(wheel.name.split("-")[1]), wheel) for wheel in Path(folder).glob("transformers-*.whl"))
    last, gone = {}, {}
    for version, wheel in wheels:
        present = {(m, n): is_code for m, names in names_in(wheel).items() for n, is_code in names.items()}
        gone.update({key: last[key] for key in last.keys() - present.keys()})
        last.update({key: (version, is_code) for key, is_code in present.items() if version.major == 4 or key in last})
    table, shared = {}, {name for module, name in last if module.count(".") in (1, 2) and ".models." not in module}
    shared |= {name for module, name in last if module == "transformers" and name.startswith("AutoModel")}
    for (module, name), (version, is_code) in sorted(gone.items()):
        # From 4.52 the package exports the classes of single models without naming them.
        is_of_one_model = module == "transformers" and (name not in shared or version.release[:2] == (4, 51))
        if not BY_FORM.fullmatch(name) and not is_of_one_model and name not in ("logger", "__getattr__"):
            release = f"{version.major}.{version.minor}"
            table.setdefault(module, {}).setdefault(release, []).append(name if is_code else f"={name}")
    lines = (f"{json.dumps(m)}: {json.dumps({r: ' '.join(n) for r, n in rows.items()})}" for m, rows in table.items())
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
