"""Each stand-in against the library's own, on the releases that still have it."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers import pytorch_utils  # noqa: E402

from loadguard.patches.legacy import helpers, model_methods  # noqa: E402

pytestmark = pytest.mark.skipif(not transformers.__version__.startswith("4."), reason="the originals are gone")
MASK = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])


@pytest.mark.parametrize("is_decoder", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("get_extended_attention_mask", (MASK, (2, 4))),
        ("get_extended_attention_mask", (MASK, (2, 2), None, torch.float16)),
        ("get_extended_attention_mask", (MASK[:, None].expand(2, 4, 4), (2, 4))),
        ("invert_attention_mask", (MASK,)),
        ("get_head_mask", (MASK[1], 3)),
        ("get_head_mask", (MASK, 2, True)),
    ],
)
def test_mask_methods(name, arguments, is_decoder):
    model = transformers.PreTrainedModel(transformers.PretrainedConfig(is_decoder=is_decoder))
    model.layer = torch.nn.Linear(1, 1)
    ours, theirs = getattr(model_methods, name)(model, *arguments), getattr(model, name)(*arguments)
    assert ours.dtype == theirs.dtype
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("heads", "pruned"), [([0], set()), ([1, 3], {1}), ([4, 2], {0, 3})])
def test_pruning(heads, pruned):
    (going, index), theirs = (m.find_pruneable_heads_and_indices(heads, 4, 2, pruned) for m in (helpers, pytorch_utils))
    assert (going, index.tolist()) == (theirs[0], theirs[1].tolist())
    layer = pytorch_utils.Conv1D(8, 8)
    for dim in (0, 1):
        ours, theirs = (module.prune_layer(layer, index, dim) for module in (helpers, pytorch_utils))
        assert all(map(torch.equal, ours.parameters(), theirs.parameters()))


@pytest.mark.parametrize("kind", ["default", "partial"])
def test_default_rotary_frequencies(kind):
    theirs = pytest.importorskip("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS["default"]
    from loadguard.patches.legacy.rope import default_frequencies

    config = transformers.LlamaConfig(rope_theta=5e5, **({"partial_rotary_factor": 0.5} if kind == "partial" else {}))
    assert torch.equal(default_frequencies(config, "cpu")[0], theirs(config, "cpu")[0])
