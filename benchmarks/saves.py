"""`save_pretrained` with loadguard against stock: time, CPU time and peak memory, as ratios within one run.

python -m benchmarks.saves            # 10 MB and 2 GB; Linux only
python -m benchmarks.saves 10 --folder /mnt/disk
"""

import argparse
import gc
import multiprocessing
import operator
import os
import re
import shutil
import statistics
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch

import loadguard


def llama(megabytes):
    import transformers

    width, layers = (256, 4) if megabytes < 100 else (1024, round(megabytes / 42))
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers, "vocab_size": 64}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))


def unet(megabytes):
    import diffusers

    width, layers = (96, 2) if megabytes < 100 else (1024, round(megabytes / 500))
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    return diffusers.UNet2DModel(block_out_channels=(width, width), layers_per_block=layers - 1, **blocks)


def adapter(megabytes):
    import peft

    config = peft.LoraConfig(r=round(megabytes * 15), target_modules="all-linear")
    return peft.get_peft_model(llama(10), config)


def pipeline(megabytes):
    import diffusers

    return diffusers.DDPMPipeline(unet(megabytes), diffusers.DDPMScheduler())


JOBS = {"transformers": llama, "diffusers": unet, "pipeline": pipeline, "peft": adapter}


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def one_save(model, folder, options, *, is_new):
    if is_new:
        shutil.rmtree(folder, ignore_errors=True)
    for file in Path(folder).rglob("*"):  # or each save would wait for the disk to finish the one before
        descriptor = os.open(file, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    Path("/proc/self/clear_refs").write_text("5")
    start, cpu = time.perf_counter(), time.process_time()
    model.save_pretrained(folder, **options)
    return time.perf_counter() - start, time.process_time() - cpu, peak_megabytes()


def serve(connection, is_guarded, *arguments, **options):
    if is_guarded:
        loadguard.install(strict=True)
    while connection.recv():
        connection.send(one_save(*arguments, **options))


def compare(model, folder, options, pairs, *, is_new):
    """Two forks of this process take turns, each going first in half of the pairs. The first pair is not counted."""
    forks, sides, results = multiprocessing.get_context("fork"), [], ([], [])
    for is_guarded in (False, True):
        ours, theirs = forks.Pipe()
        side = forks.Process(target=serve, args=(theirs, is_guarded, model, folder, options), kwargs={"is_new": is_new})
        side.start()
        theirs.close()
        sides.append((side, ours))
    for pair in range(pairs + 1):
        for turn in (pair % 2, 1 - pair % 2):
            sides[turn][1].send(True)
            results[turn].append(sides[turn][1].recv())
    for side, connection in sides:
        connection.send(False)
        side.join()
    stock, guarded = (list(zip(*each[1:], strict=True)) for each in results)
    medians = [statistics.median(map(operator.truediv, *both)) for both in zip(guarded, stock, strict=True)]
    return min(stock[0]), min(guarded[0]) / min(stock[0]), *medians


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("megabytes", nargs="*", type=int, default=[10, 2000])
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--pairs", type=int, help="default: 100 below 100 MB, else 8")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    torch.set_num_threads(1)
    print("| Model | MB | Files | Folder | Stock ms | Best time | Median time | CPU | Memory |\n" + "|---" * 9 + "|")
    for megabytes in arguments.megabytes:
        for job in arguments.jobs:
            if not find_spec(job.replace("pipeline", "diffusers")) or (job == "peft" and megabytes >= 100):
                continue
            model = JOBS[job](megabytes)
            gc.collect()
            gc.freeze()  # install() looks through the live objects
            layouts = {"one": {}} if job == "peft" else {"one": {}, "shards": {"max_shard_size": megabytes * 300_000}}
            pairs = arguments.pairs or (100 if megabytes < 100 else 8)
            for layout, options in layouts.items():
                for is_new in (True, False):
                    with tempfile.TemporaryDirectory(dir=arguments.folder) as root:
                        seconds, *ratios = compare(model, f"{root}/model", options, pairs, is_new=is_new)
                        size = sum(file.stat().st_size for file in Path(root).rglob("*")) / 1e6
                    cells = [job, f"{size:.0f}", layout, "new" if is_new else "older save", f"{seconds * 1000:.0f}"]
                    print("|", " | ".join([*cells, *(f"{ratio:.2f}" for ratio in ratios)]), "|", flush=True)
            gc.unfreeze()


if __name__ == "__main__":
    main()
