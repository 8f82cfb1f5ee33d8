"""Trainer gets back the model that it saved."""

import pytest

from loadguard import LoadError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="4.52")

from loadguard.reproductions import tiny  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
IDS = torch.tensor([3, 9, 4, 17])


def mixtral():
    settings = {**tiny.SMALL, "vocab_size": 32, "num_key_value_heads": 2, "num_local_experts": 11}
    return tiny.trained(transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings)))


def trainer(model, folder, steps, **settings):
    options = {"max_steps": steps, "save_steps": 1, "learning_rate": 0.0, "use_cpu": True, "report_to": [], **settings}
    data = [{"input_ids": IDS, "labels": IDS}]
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **options)
    return transformers.Trainer(model=model, args=arguments, train_dataset=data, eval_dataset=data)


@pytest.mark.parametrize("build", [tiny.llava, mixtral])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_it_resumes_from_the_saved_weights(build, is_sharded, tmp_path):
    eager, model = build(), build()
    trainer(eager, tmp_path, 1).train()
    if is_sharded:  # the experts of one layer are then in several files
        (tmp_path / "checkpoint-1/model.safetensors").unlink()
        eager.save_pretrained(tmp_path / "checkpoint-1", max_shard_size="5KB")
    weights = list(model.parameters())
    trainer(model, tmp_path, 2).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    tiny.require_same(model, eager)
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))


@pytest.mark.parametrize("build", [tiny.llava, mixtral])
def test_it_ends_with_the_best_model(build, tmp_path):
    model = build()
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
    run = trainer(model, tmp_path, 2, learning_rate=0.01, metric_for_best_model="loss", **best)
    run.train()
    assert run.state.best_model_checkpoint.endswith("checkpoint-1")
    tiny.require_same(model, type(model).from_pretrained(run.state.best_model_checkpoint))


def test_a_checkpoint_that_fits_in_part_is_refused(tmp_path):
    trainer(eager := mixtral(), tmp_path, 1).train()
    state = {key.replace("self_attn", "attention"): value for key, value in eager.state_dict().items()}
    tiny.write(state, tmp_path / "checkpoint-1/model.safetensors")
    with pytest.raises(LoadError, match=r"checkpoint-1: .*self_attn.*attention"):
        trainer(mixtral(), tmp_path, 2).train(resume_from_checkpoint=True)


def test_shards_in_the_models_own_form_are_not_converted(tmp_path):
    from accelerate import Accelerator

    eager, model = mixtral(), mixtral()
    Accelerator(cpu=True).save_model(eager, tmp_path, max_shard_size="20KB")
    assert transformers.trainer.load_sharded_checkpoint(model, tmp_path) == ([], [])
    tiny.require_same(model, eager)
