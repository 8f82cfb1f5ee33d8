"""8 threads x 25 guarded loads in mixed dtypes, against the same loads in sequence. Every load is checked."""

import itertools
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import torch
import transformers

import loadguard
from loadguard.reproductions import tiny
from loadguard.reproductions.tiny import components


def load(job):
    model_class, folder, dtype = job
    return model_class.from_pretrained(folder, torch_dtype=dtype)


def main(folder, rounds):
    warnings.simplefilter("ignore")
    loadguard.install(strict=True)
    for library in (transformers, diffusers):
        library.utils.logging.disable_progress_bar()
        library.utils.logging.set_verbosity_error()
    clip = transformers.CLIPModel(transformers.CLIPConfig())
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4))
    small_gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2))
    suites = {"tiny": [tiny.clip(), small_gpt2], "CLIP ViT-B/32 and 4 GPT-2 layers": [clip, gpt2]}
    for title, models in suites.items():
        kinds = []
        for index, model in enumerate([*models, tiny.stable_diffusion()]):
            model.save_pretrained(folder / str(index))
            kinds += [(type(model), folder / str(index), d) for d in (torch.float32, torch.float16, torch.bfloat16)]
        expected = {job: components(load(job)) for job in kinds}
        jobs = list(itertools.islice(itertools.cycle(kinds), 200))

        def check(job, expected=expected):
            for name, model in components(load(job)).items():
                tiny.require_same(model, expected[job][name])

        def seconds(workers, action, jobs=jobs):
            start = time.perf_counter()
            with ThreadPoolExecutor(workers) as pool:
                list(pool.map(lambda each: action(each) and None, jobs))
            return time.perf_counter() - start

        seconds(8, check)
        threaded, sequential = map(
            min, zip(*[(seconds(8, load), seconds(1, load)) for _ in range(rounds)], strict=True)
        )
        print(f"{title}: 200 of 200 right; 8 threads / in sequence {threaded / sequential:.2f} ({sequential:.1f} s)")


main(Path(sys.argv[1]), int(sys.argv[2]))
