"""A real CLIP, built on the meta device and loaded: wrong without loadguard, right with it. Downloads nothing."""

import sys

import torch
from transformers import CLIPVisionConfig, CLIPVisionModel

import loadguard

config = CLIPVisionConfig(
    hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=64
)
saved = CLIPVisionModel(config).eval()
image = torch.randn(1, 3, 64, 64)
# Makes uninitialised memory the same on every run. Otherwise it may give a crash, or a wrong embedding and no error.
torch.use_deterministic_algorithms(True)


def load_and_embed():
    with torch.device("meta"):
        model = CLIPVisionModel(config)
    model.to_empty(device="cpu")
    print("  torch says:", model.load_state_dict(saved.state_dict(), strict=True, assign=True))
    position_ids = next(buffer for name, buffer in model.named_buffers() if name.endswith("position_ids"))
    print("  position_ids:", position_ids[0, :3].tolist())
    try:
        is_right = torch.equal(model.eval()(image).pooler_output, saved(image).pooler_output)
    except IndexError as error:
        print("  embedding: IndexError:", error)
        return False
    print("  embedding:", "identical to the saved model's" if is_right else "wrong")
    return is_right


print("Without loadguard")
load_and_embed()

loadguard.install()
print("With loadguard")
sys.exit(0 if load_and_embed() else 1)
