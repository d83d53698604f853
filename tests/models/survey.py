"""Serves a twin of every model type in transformers, and judges it by PEFT.

It fails if one is wrong or crashes. `make test-models` runs it.
"""

import argparse
import logging
import multiprocessing
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

from loraplex import InvalidArgumentError
from tests.support.engines import check_staggered, greedy, make_engine
from tests.support.tiny import random_prompt
from tests.support.twins import TYPES, WINDOW, NoTwinError, save_twin

TABLE = Path("docs/model-types.md")
BUDGET, LEAST_RIGHT = 32, 0.9
_WAYS = {
    "native": "Native",
    "transformers, packed": "Hosted, packed",
    "transformers, by sequence": "Hosted, by sequence",
    "transformers, by sequence, no cache": "Hosted, by sequence, with no cache",
}


def check_twin(tiny, names=("all", None, "some"), **settings):
    """Returns the way that the model ran. Prompts are longer than the window and the budget."""
    requests = [greedy(random_prompt(WINDOW + 11 + 9 * i), name, 4) for i, name in enumerate(names)]
    with make_engine(tiny, max_batch_tokens=BUDGET, **{"memory": "64MiB"} | settings) as engine:
        check_staggered(engine, tiny.judge, requests, gap=0)
        return engine.info()["model_impl"]


def verdict(model_type):
    """Returns the type, its outcome, and the way that it ran or the reason."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            return model_type, "right", check_twin(save_twin(Path(folder), model_type))
        except NoTwinError as error:
            return model_type, "no twin", str(error)
        except InvalidArgumentError as error:
            return model_type, "refused", str(error)
        except Exception as error:
            return model_type, "failed", f"{type(error).__name__}: {error}"[:400]


def write_table(results):
    def listed(outcome, detail=None):
        types = (t for t, o, d in results if o == outcome and detail in (None, d))
        return ", ".join(f"`{name}`" for name in types)

    lines = [
        "# Model types\n",
        f"`make test-models` wrote this page with transformers {transformers.__version__}. "
        "It serves a tiny random twin of each type, with two\nadapters and the base model in one "
        "batch, and compares the answers with PEFT's. [Base models](models.md) has the ways.\n",
        "A real checkpoint may set options that its twin does not, so the way is chosen again each "
        "time a server starts.\n",
        "| way | `model_type` |\n|---|---|",
        *(f"| {title} | {listed('right', way)} |" for way, title in _WAYS.items()),
        "\n## Refused\n\n| `model_type` | reason |\n|---|---|",
        *(f"| `{t}` | {d.replace('|', '/')} |" for t, o, d in results if o == "refused"),
        "\n## Untested\n",
        "transformers could not build or run these at the twins' sizes. A real checkpoint of one "
        "is served if it passes the\ncomparison at start-up: " + listed("no twin") + ".",
    ]
    TABLE.write_text("\n".join(lines) + "\n")


def _quieten():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="only these, and write no table")
    parser.add_argument("--jobs", type=int, default=2)
    options, results = parser.parse_args(), []
    with multiprocessing.get_context("spawn").Pool(options.jobs, _quieten) as pool:
        for result in pool.imap(verdict, options.types or TYPES):
            print(*(" ".join(part.split()) for part in result), sep=" | ", flush=True)
            results.append(result)
    counts = Counter(outcome for _, outcome, _ in results)
    share = counts["right"] / max(1, len(results) - counts["no twin"])
    print(f"{dict(counts)}: {share:.0%} of the types with a twin are right")
    if not options.types:
        write_table(results)
    if counts["failed"] or share < LEAST_RIGHT:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
