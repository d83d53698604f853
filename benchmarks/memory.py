"""What the base weights cost: with many adapters and aliases, and on each of two ranks."""

import tempfile
from pathlib import Path

import psutil
import torch

from benchmarks.random_adapters import write_adapter
from examples.local_server import local_server
from loraplex_client import Client
from tests.support.tiny import save_model

NUM_ADAPTERS, NUM_ALIASES = 16, 100
SIZES = {
    "vocab_size": 32000,
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
}


def write_config(root: Path) -> Path:
    """A toy model beside each real one gives what a process takes without weights."""
    save_model(root / "toy", "llama", {}, torch.bfloat16)
    save_model(root / "big", "llama", SIZES, torch.bfloat16)
    for i in range(NUM_ADAPTERS):
        write_adapter(root / "adapters" / str(i), root / "big", rank=1, seed=i)
    targets = ["", *map(str, range(NUM_ADAPTERS))]
    aliases = "".join(f'a{i} = "{targets[i % len(targets)]}"\n' for i in range(NUM_ALIASES))
    tables = ['[defaults]\ndevice = "cpu"\n']
    for model in ("toy", "big"):
        for ranks in (1, 2):
            tables += [f'[models.{model}{ranks}]\nmodel = "{model}"\ntensor_parallel = {ranks}\n']
    tables += ['[models.many]\nmodel = "big"\nadapters = "adapters"\n[models.many.aliases]\n']
    (root / "server.toml").write_text("".join(tables) + aliases)
    return root / "server.toml"


def measure(url: str, model: str) -> list[int]:
    """Each rank's private memory, once the base model and every name have answered."""
    with Client(url, model) as client:
        for name in [None, *(adapter["name"] for adapter in client.adapters())]:
            client.generate([5, 6, 7], name, max_tokens=2)
        infos = [psutil.Process(rank["pid"]).memory_info() for rank in client.info()["ranks"]]
    return [info.rss - info.shared for info in infos]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config = write_config(Path(scratch))
        stored = Path(scratch, "big", "model.safetensors").stat().st_size
        with local_server(f"--config={config}") as server:
            names = ("toy1", "toy2", "big1", "big2", "many")
            sizes = {name: measure(server.url, name) for name in names}

    rows = {
        "one rank": sizes["big1"][0] - sizes["toy1"][0],
        f"with {NUM_ADAPTERS} adapters and {NUM_ALIASES} aliases": sizes["many"][0]
        - sizes["toy1"][0],
        **{f"rank {i} of 2": sizes["big2"][i] - sizes["toy2"][i] for i in range(2)},
    }
    print(f"\nThe weights file has {stored / 2**20:.0f} MiB. Private memory above a toy model's:")
    for name, size in rows.items():
        print(f"{name:34}{size / 2**20:6.0f} MiB, {size / stored:.2f} of the file")


if __name__ == "__main__":
    main()
