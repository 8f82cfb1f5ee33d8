"""Damaged checkpoints: the error names the file, the component and the cause, and old handlers still catch it."""

import hashlib
import json

import pytest

from loadguard import LoadError
from loadguard.catalogue import within

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from loadguard.reproductions import tiny  # noqa: E402
from tests.patches.transformers.test_loader import READS_BIN, save  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
DAMAGE = {
    "truncated": ("truncated", lambda file, _: file.write_bytes(file.read_bytes()[:-20])),
    "cut in the header": ("truncated", lambda file, _: file.write_bytes(file.read_bytes()[:30])),
    "empty": ("empty", lambda file, _: file.write_bytes(b"")),
    "pointer": ("git-LFS pointer", lambda file, _: file.write_bytes(POINTER)),
    "missing": ("missing", lambda file, _: file.unlink()),
    "overwritten": ("overwritten", lambda file, other: file.write_bytes(other.read_bytes())),
}


def digest(folder):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in folder.rglob("*") if file.is_file()}


def assert_explained(load, folder, file, cause, stock):
    stock_error = Exception
    try:
        with stock():
            load()
    except Exception as error:  # noqa: BLE001 - whatever stock raises is the expectation
        stock_error = type(error)
    before = digest(folder)
    with pytest.raises(LoadError) as caught:
        load()
    assert str(file) in str(caught.value)
    assert cause in str(caught.value)
    assert cause == "overwritten" or isinstance(caught.value, stock_error)
    assert digest(folder) == before
    return caught.value


@pytest.mark.parametrize("kind", ["safetensors", "bin"] if READS_BIN else ["safetensors"])
@pytest.mark.parametrize(("damage", "shards"), [(name, 3) for name in DAMAGE] + [("truncated", 1), ("pointer", 1)])
def test_transformers(tmp_path, stock, damage, shards, kind):
    eager = tiny.clip()
    save(eager.state_dict(), tmp_path, eager.config, kind, shards)
    files = sorted(tmp_path.glob(f"*.{kind}"))
    cause, spoil = DAMAGE[damage]
    spoil(files[-1], files[0])
    assert_explained(lambda: type(eager).from_pretrained(tmp_path), tmp_path, files[-1], cause, stock)


@pytest.mark.parametrize("damage", DAMAGE)
def test_diffusers_shards(tmp_path, stock, damage):
    if not within(pytest.importorskip("diffusers").__version__, ">=0.29"):
        pytest.skip("this diffusers writes no shards")
    eager = tiny.vae()
    eager.save_pretrained(tmp_path, max_shard_size="4KB")
    files = sorted(tmp_path.glob("*.safetensors"))
    cause, spoil = DAMAGE[damage]
    spoil(files[-1], files[0])
    assert_explained(lambda: type(eager).from_pretrained(tmp_path), tmp_path, files[-1], cause, stock)


@pytest.mark.parametrize("component", ["unet", "text_encoder"])
@pytest.mark.parametrize("damage", ["truncated", "pointer"])
def test_a_pipeline_names_the_component(tmp_path, stock, component, damage):
    pytest.importorskip("diffusers")
    pipeline = tiny.stable_diffusion()
    pipeline.save_pretrained(tmp_path)
    (file,) = (tmp_path / component).glob("*.safetensors")
    cause, spoil = DAMAGE[damage]
    spoil(file, None)
    error = assert_explained(lambda: type(pipeline).from_pretrained(tmp_path), tmp_path, file, cause, stock)
    assert error.findings[0].where.endswith(component)


def test_a_broken_index_is_named(tmp_path, stock):
    eager = tiny.clip()
    save(eager.state_dict(), tmp_path, eager.config, shards=2)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text()[:40])
    assert_explained(lambda: type(eager).from_pretrained(tmp_path), tmp_path, index, "shard index", stock)


def test_an_index_entry_that_the_model_does_not_need_is_no_fault(tmp_path):
    eager = tiny.clip()
    save(eager.state_dict(), tmp_path, eager.config, shards=2)
    file = tmp_path / "model.safetensors.index.json"
    index = json.loads(file.read_text())
    index["weight_map"]["text_model.embeddings.position_ids"] = index["weight_map"]["logit_scale"]
    file.write_text(json.dumps(index))
    tiny.require_same(type(eager).from_pretrained(tmp_path), eager)


def test_an_unrelated_error_is_not_blamed_on_a_file_that_was_not_read(tmp_path):
    eager = tiny.clip()
    eager.save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(POINTER)
    with pytest.raises((RuntimeError, ValueError)) as caught:
        type(eager).from_pretrained(tmp_path, projection_dim=3)
    assert "git-LFS" not in str(caught.value)


def test_an_index_that_names_a_tied_head_does_not_stop_a_new_head(tmp_path):
    config = transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **tiny.SMALL)
    eager = tiny.trained(transformers.LlamaForCausalLM(config))
    save(
        {key: value for key, value in eager.state_dict().items() if key != "lm_head.weight"}, tmp_path, config, shards=2
    )
    file = tmp_path / "model.safetensors.index.json"
    index = json.loads(file.read_text())
    index["weight_map"]["lm_head.weight"] = index["weight_map"]["model.embed_tokens.weight"]
    file.write_text(json.dumps(index))
    (tmp_path / "model.safetensors.index.fp16.json").symlink_to("not-downloaded")
    tiny.require_same(transformers.LlamaForSequenceClassification.from_pretrained(tmp_path).model, eager.model)


def test_a_damaged_file_in_the_working_directory_is_not_blamed(tmp_path, monkeypatch):
    eager = tiny.clip()
    eager.config.save_pretrained(tmp_path / "model")
    for name in ("model.safetensors", "pytorch_model.bin", "diffusion_pytorch_model.safetensors"):
        (tmp_path / name).write_bytes(POINTER)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OSError) as caught:
        pytest.importorskip("diffusers").AutoencoderKL.from_pretrained(str(tmp_path / "model"))
    assert "git-LFS" not in str(caught.value)
