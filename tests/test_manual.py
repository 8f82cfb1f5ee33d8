"""Every example of the manual runs as it is written, on tiny models, and gives the error or output that is shown.

A `text` block shows the result of the Python example before it. `...` in it stands for any text.
"""

import gc
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import loadguard
from loadguard.cli.fingerprint import file as fingerprint_file
from loadguard.cli.main import main

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from loadguard.reproductions import tiny  # noqa: E402

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^(?:\$ | *- run: )?((?:loadguard|pytest --loadguard)\b.*)", re.MULTILINE)
SIZES = {**tiny.TEXT, "max_position_embeddings": 32}

OLD_MODEL = """
import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import is_torch_fx_available

class Config(PretrainedConfig):
    model_type = "manual"

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(6, 4, config.pad_token_id)
"""
OWN_CODE = """
import torch
from loadguard.reproductions import tiny

def load():
    model = tiny.Net()
    model.load_state_dict(dict.fromkeys(model.state_dict(), torch.ones(6, 4)))
    return model

def example():
    return {"ids": torch.tensor([[1, 2]])}
"""
GUARDED_PROGRAM = "import loadguard\nassert 'skipped' not in loadguard.status().values()\n"
TEXT_FILES = {
    "requirements.txt": "torch==2.13.0\ntransformers==4.57.6\n",
    "constraints.txt": "accelerate==1.16.0\n",
    "uv.lock": '[[package]]\nname = "torch"\nversion = "2.13.0"\n',
    "train.py": GUARDED_PROGRAM,
    "package/module.py": GUARDED_PROGRAM,
    "test_project.py": f"def test_guarded():\n    exec({GUARDED_PROGRAM!r})\n",
    "pytest.ini": "",
    "app/models.py": OWN_CODE,
    "batch.json": '{"ids": [[1, 2]]}',
}


def blocks(page):
    return BLOCK.findall(PAGES[page].read_text(encoding="utf-8"))


def examples(page):
    """Each Python example, with the result that the page shows for it."""
    found = blocks(page)
    after = [text if language == "text" else "" for language, text in [*found[1:], ("", "")]]
    return [(code, shown) for (language, code), shown in zip(found, after, strict=False) if language == "python"]


def commands(page):
    scripts = "".join(text for language, text in blocks(page) if language in ("console", "sh", "yaml"))
    return [shlex.split(line, comments=True) for line in COMMAND.findall(scripts)]


def is_as_shown(actual, shown):
    pattern = ".*".join(map(re.escape, re.split(r" ?\.\.\.", shown.strip())))
    return re.fullmatch(pattern, actual.strip(), re.DOTALL)


def saved_as(model, folder, state):
    model.save_pretrained(folder)
    tiny.write(state, next(folder.glob("*.safetensors")))


def renamed_clip(folder):
    clip = tiny.clip()
    saved_as(clip, folder, {key.replace("text_model.", "text_encoder."): v for key, v in clip.state_dict().items()})


def decoder_only(folder):
    vae = tiny.vae()
    saved_as(vae, folder, {k: v for k, v in vae.state_dict().items() if not k.startswith(("encoder.", "quant_conv."))})


def half_a_lora(file):
    peft, unet = pytest.importorskip("peft"), tiny.unet()
    unet.add_adapter(tiny.lora(target_modules=["mid_block.attentions.0.transformer_blocks.0.attn1.to_q"]))
    tiny.write({f"unet.{k}": v for k, v in peft.get_peft_model_state_dict(unet).items() if "lora_B" in k}, file)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))


def distributed_checkpoint(folder):
    import torch.distributed.checkpoint as dcp

    dcp.save(llama().state_dict(), checkpoint_id=folder, no_dist=True)


def old_model(folder):
    folder.mkdir()
    (folder / "old.py").write_text(OLD_MODEL)
    auto_map = {"AutoConfig": "old.Config", "AutoModelForCausalLM": "old.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "manual", "auto_map": auto_map}))
    tiny.write({"embed.weight": torch.ones(6, 4)}, folder / "model.safetensors")


STAND_INS = {  # by the name under which an example loads it
    "model.safetensors": lambda file: tiny.write({"embed.weight": torch.ones(6, 4)}, file),
    "batch.safetensors": lambda file: tiny.write({"ids": torch.tensor([[1, 2]])}, file),
    "upload.safetensors": half_a_lora,
    "my-pipeline": lambda folder: tiny.stable_diffusion().save_pretrained(folder),
    "my-clip": lambda folder: tiny.clip().save_pretrained(folder),
    "my-llama": lambda folder: llama().save_pretrained(folder),
    "my-checkpoint": distributed_checkpoint,
    "my-old-model": old_model,
    "renamed-clip": renamed_clip,
    "decoder-only": decoder_only,
    "google-bert/bert-base-uncased": lambda folder: bert().save_pretrained(folder),
}


def provide(names):
    for name in names:
        if name in STAND_INS and not Path(name).exists():
            STAND_INS[name](Path(name))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The reader's folder. loadguard is not installed until an example does that."""
    gc.freeze()  # install() and verify look through the live objects
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.delenv("LOADGUARD_SKIP", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    for name, text in TEXT_FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    torch.manual_seed(0)


@pytest.fixture
def one_rank():
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("fully_shard is public from torch 2.6 on")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def tiny_open_clip(monkeypatch):
    open_clip = pytest.importorskip("open_clip")
    for name in ("onnx", "onnxscript", "onnxruntime"):
        pytest.importorskip(name)
    vision = {"image_size": 224, "patch_size": 112, "width": 32, "head_width": 16, "layers": 1}
    text = {"width": 32, "heads": 2, "layers": 1}
    monkeypatch.setattr(open_clip, "create_model", lambda name: open_clip.CLIP(16, vision, text))


FIXTURES = {"fully_shard": "one_rank", "open_clip": "tiny_open_clip"}  # by a word of the examples that need it


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_its_python_examples_run(page, project, request, capsys):
    source = "".join(code for code, _ in examples(page))
    for library in re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE):
        pytest.importorskip(library)
    for word in FIXTURES.keys() & re.findall(r"\w+", source):
        request.getfixturevalue(FIXTURES[word])
    provide(re.findall(r'"([^"\n]*)"', source))
    names = {"Model": tiny.Net}
    for code, shown in examples(page):
        capsys.readouterr()
        if shown.startswith("LoadError: "):
            with pytest.raises(loadguard.LoadError) as raised:
                exec(code, names)
            actual = f"LoadError: {raised.value}"
        else:
            exec(code, names)
            # The exporter prints its progress before the example's own lines.
            actual = "\n".join(line for line in capsys.readouterr().out.splitlines() if "[torch.onnx]" not in line)
        assert not shown or is_as_shown(actual, shown), actual
    assert not {"skipped", "failed"} & set(loadguard.status().values())


def run_in_another_process(words):
    search = [str(Path(loadguard.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(search),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "loadguard.cli.pytest_plugin",
        # torchrun's default is one fixed port, which another test run may hold.
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ENDPOINT": "127.0.0.1:0",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "PET_MONITOR_INTERVAL": "0.1",
    }
    return subprocess.run([sys.executable, "-m", *words], env=environment, timeout=300).returncode


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_its_commands_pass(page, project, capsys):
    for words in commands(page):
        if words == ["loadguard", "probe"]:
            continue  # test_reproductions.py runs every reproduction, and that takes long
        provide(words)
        status = main(words[1:]) if words[1] in ("check", "probe", "verify") else run_in_another_process(words)
        printed = capsys.readouterr()
        is_newer_stack = words == ["loadguard", "check"] and "outside the tested range" in printed.out
        assert status == int(is_newer_stack), (words, printed)


def test_verify_words_a_changed_output_as_shown(project, monkeypatch, capsys):
    """The page shows a real upgrade. Here a layer that changes one padded row stands in for it."""
    (shown,) = (text for language, text in blocks("verify.md") if language == "text")
    transformers.BioGptForCausalLM(transformers.BioGptConfig(**SIZES)).save_pretrained("biogpt")
    assert main(["verify", "biogpt", "--save", "fingerprint.json"]) == 0
    normalise = torch.nn.LayerNorm.forward

    def changed(layer, hidden):
        result = normalise(layer, hidden)
        return torch.cat([result[:2], -result[2:]])

    monkeypatch.setattr(torch.nn.LayerNorm, "forward", changed)
    assert main(["verify", "biogpt", "--against", "fingerprint.json"]) == 1
    assert is_as_shown(capsys.readouterr().out, "..." + re.sub(r"by [\d.]+", "by ...", shown) + "...")


def test_the_fingerprint_that_is_shown_can_be_read(tmp_path):
    (shown,) = (text for language, text in blocks("verify.md") if language == "json")
    (tmp_path / "shown.json").write_text(shown, encoding="utf-8")
    fingerprint_file.write(fingerprint_file.read(tmp_path / "shown.json"), tmp_path / "written.json")
    assert json.loads((tmp_path / "written.json").read_text()) == json.loads(shown)


def prose(path):
    return BLOCK.sub("", path.read_text(encoding="utf-8"))


def anchors(path):
    titles = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_its_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(PAGES[page])):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
