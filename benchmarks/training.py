"""Meta builds, meta loads and `materialize`, against their rivals. The two sides take turns in one process.

python -m benchmarks.training [experts] [build] [materialize]
"""

import argparse
import gc
import statistics
import tempfile
import time
import warnings

import accelerate
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import loadguard


def seconds(job, guarded):
    loadguard.install(strict=True) if guarded else loadguard.uninstall()
    gc.collect()
    start, cpu_start = time.perf_counter(), time.process_time()
    result = job()
    taken = time.perf_counter() - start, time.process_time() - cpu_start
    del result
    return taken


def compare(title, ours, theirs, rounds):
    turns = [(seconds(ours, guarded=True), seconds(theirs, guarded=False)) for _ in range(rounds + 1)][1:]
    wall, cpu = (statistics.median(other[at] / guarded[at] for guarded, other in turns) for at in (0, 1))
    times = " / ".join(f"{statistics.median(turn[side][0] for turn in turns) * 1e3:.0f}" for side in (0, 1))
    print(f"{title:60} {wall:.2f}x as fast, {cpu:.2f}x in CPU time ({times} ms)", flush=True)


def built(build, context=lambda: torch.device("meta")):
    with context():
        return build()


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(16, 16, bias=False) for _ in range(3))


def mixture():
    return nn.ModuleList(nn.ModuleList(Expert() for _ in range(160)) for _ in range(50))


def experts(rounds):
    with tempfile.TemporaryDirectory() as folder:
        save_file(mixture().state_dict(), file := f"{folder}/model.safetensors")

        def load(*context):
            model = built(mixture, *context)
            model.load_state_dict(load_file(file), assign=True)
            return model

        title = "meta load of 24,000 tensors / init_empty_weights + assign"
        compare(title, load, lambda: load(accelerate.init_empty_weights), rounds)


def build(rounds):
    def job():
        return built(lambda: transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config()))

    compare("meta build of DeepSeek-V3, 671B / stock", job, job, rounds)


def materialize(rounds):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    llama = transformers.LlamaConfig(num_hidden_layers=30, tie_word_embeddings=True, **sizes)
    builds = {
        "Llama, 125M": lambda: transformers.LlamaForCausalLM(llama),
        "BERT base": lambda: transformers.BertModel(transformers.BertConfig()),
        "24 encoder layers, 512 wide": lambda: nn.Sequential(*(nn.TransformerEncoderLayer(512, 8) for _ in range(24))),
        "tiny GPT-2": lambda: transformers.GPT2Model(transformers.GPT2Config(n_layer=2, n_embd=24, vocab_size=99)),
    }
    for name, eager in builds.items():
        title = f"meta build + materialize, {name} / eager"
        compare(title, lambda eager=eager: loadguard.materialize(built(eager), "cpu", seed=0), eager, rounds)


def main():
    groups = {group.__name__: group for group in (experts, build, materialize)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(groups)}; all by default")
    parser.add_argument("--rounds", type=int, default=5, help="turns per side; the median counts")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(groups):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {torch.get_num_threads()} thread(s)")
    for name in options.groups or groups:
        groups[name](options.rounds)


if __name__ == "__main__":
    main()
