"""Which calls show what a loaded model or pipeline does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loadguard.cli.behaviour import inputs
from loadguard.cli.behaviour.inputs import NEW_TOKENS, PROMPT, Inputs
from loadguard.cli.models import Loaded, pretrained
from loadguard.core.loading.audit import components

FORWARD, GENERATE = "forward", "generate"


class Trial(NamedTuple):
    name: str
    model: Any
    call: Callable[..., Any]
    attempts: list[Inputs]  # the first that runs is kept
    is_sure: bool  # the inputs are of the right kind, so a crash is the model's
    is_in_range: bool = False  # only their layout is a guess, so NaN is the model's


def is_a(value: Any, name: str) -> bool:
    """By name, so that no library is imported to find out."""
    return any(base.__name__ == name for base in type(value).__mro__)


def unwrapped(model: Any) -> Any:
    """The model whose signature counts, under torch.compile and peft."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if is_a(model, "PeftModel") else model


def of_whole(loaded: Loaded) -> Iterator[Trial]:
    model = loaded.model
    if is_a(model, "DiffusionPipeline"):
        model.set_progress_bar_config(disable=True)
        attempts = inputs.for_pipeline(model)
        is_sure = {"unet", "vae", "text_encoder"} <= components(model).keys() and "image" not in attempts[0]
        yield Trial("pipeline", model, model, attempts, is_sure and "height" in attempts[0])
    elif is_a(model, "CrossEncoder"):
        pairs = [[PROMPT, "a fox"], [PROMPT, PROMPT]]
        yield Trial("predict", model, lambda texts: model.predict(texts), [{"texts": pairs}], True)
    elif is_sentence_encoder(model):
        yield Trial("encode", model, lambda texts: model.encode(texts), [{"texts": [PROMPT, "Zoë, 42!"]}], True)
    elif loaded.source and _reads_images_in_text(model) and loaded.source.find("preprocessor_config.json"):
        yield Trial("image", model, functools.partial(_with_image, loaded), [{"image": {"image": 64}}], False)


def forwards(loaded: Loaded) -> Iterator[Trial]:
    if is_sentence_encoder(loaded.model) or is_a(loaded.model, "CrossEncoder"):
        return
    for component, model in components(loaded.model).items():
        inner, is_sure = unwrapped(model), False
        if is_a(inner, "PreTrainedModel") and (attempts := inputs.for_transformers(inner)):
            is_text_enough = "input_ids" in attempts[-1] and _reads_images_in_text(inner)
            is_sure = not inputs.lacks_data(inner.forward, attempts[0], counts_optional=not is_text_enough)
        elif is_a(inner, "ModelMixin"):
            attempts = inputs.for_diffusers(inner)
        else:
            attempts = inputs.for_module(inner)
        yield Trial(f"{component}/{FORWARD}".lstrip("/"), model, model, attempts, is_sure, is_a(inner, "ModelMixin"))


def is_sentence_encoder(model: Any) -> bool:
    return is_a(model, "SentenceTransformer") or is_a(model, "SparseEncoder")


def _reads_images_in_text(model: Any) -> bool:
    return bool(inputs.setting(getattr(model, "config", None), "image_token_id", "image_token_index"))


def _with_image(loaded: Loaded, image: Any) -> Any:
    """The processor says where the image goes. Its pixels become fixed noise, since resizing differs by backend."""
    assert loaded.source
    processor = pretrained.preprocessor("AutoProcessor", loaded.source)
    batch = dict(processor(text=[f"{processor.image_token} {PROMPT}"], images=[image], return_tensors="pt"))
    batch["pixel_values"] = torch.randn(batch["pixel_values"].shape).to(loaded.model.dtype)
    return loaded.model(**batch)


def generates(model: nn.Module) -> bool:
    model = unwrapped(model)
    # Older releases let a masked language model generate, and no one does.
    if not is_a(model, "PreTrainedModel") or type(model).__name__.endswith(("ForMaskedLM", "ForPreTraining")):
        return False
    return bool(model.can_generate()) and model.get_output_embeddings() is not None


def prompt_of(forward: Inputs) -> Inputs:
    """Without the row that is padded on the right, after which nothing can be generated."""
    return inputs.cut({name: value for name, value in forward.items() if name != "decoder_input_ids"}, slice(2))


class Greedy:
    """A few steps through the cache. It follows the tokens of an earlier run, so a near tie cannot part the two."""

    def __init__(self, model: Any, tokens: list[list[int]] | None) -> None:
        self.model, self.followed = model, tokens or []
        self.tokens: list[list[int]] = []  # by step, then by row
        self.scores: list[Tensor] = []

    def generate(self, **prompt: Any) -> dict[str, Tensor]:
        from transformers import LogitsProcessorList

        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        self.model.generate(**prompt, **options, logits_processor=LogitsProcessorList([self]))
        return {"scores": torch.stack(self.scores, 1)}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.scores.append(scores.clone())
        ends = self.model.generation_config.eos_token_id
        ends = [end for end in (ends if isinstance(ends, list) else [ends]) if end in range(scores.shape[1])]
        going_on = scores.clone()
        going_on[:, ends] = -torch.inf  # an ended row would show nothing more
        tokens = going_on.argmax(-1)
        if len(self.tokens) < len(self.followed):
            tokens = tokens.new_tensor(self.followed[len(self.tokens)]).clamp(0, scores.shape[1] - 1)
        self.tokens.append(tokens.tolist())
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, None], 0.0)
