"""Narrow T5-small's feed-forward blocks on some text, and test them on other text.

It needs transformers. The text is Python's documentation, and the task is to fill in masked spans.
"""

import argparse
import statistics
import timeit
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, T5ForConditionalGeneration

import pathnet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--keep", type=float, default=0.5)
parser.add_argument("--out", type=Path, default=Path("results/t5-pruned"))
options = parser.parse_args()

NAME = "google-t5/t5-small"
tokenizer, model = (
    AutoTokenizer.from_pretrained(NAME),
    T5ForConditionalGeneration.from_pretrained(NAME),
)
words = " ".join(topics.values()).split()[:12_000]
tokens = tokenizer(" ".join(words), return_tensors="pt").input_ids[0, : 12 * 8 * 140]
sentinels = torch.tensor(tokenizer.convert_tokens_to_ids([f"<extra_id_{i}>" for i in range(7)]))


def masked(passages: torch.Tensor) -> dict[str, torch.Tensor]:
    """The last 3 of every 20 tokens give way to a sentinel, and become the labels."""
    spans, marks = passages.view(8, 7, 20), sentinels.expand(8, 7)[..., None]
    inputs, labels = torch.cat([spans[..., :17], marks], 2), torch.cat([marks, spans[..., 17:]], 2)
    return {"input_ids": inputs.flatten(1), "labels": labels.flatten(1)}


batches = [masked(passages) for passages in tokens.view(12, -1)]
seen, held_out = batches[:8], batches[8:]
smaller = pathnet.prune_on_data(model, seen, keep=options.keep)
errors = vars(smaller)["pruning_errors"].values()
print(f"the blocks' errors on the seen text run from {min(errors):.1%} to {max(errors):.1%}")

smaller.save_pretrained(options.out)  # type: ignore[operator]
models = {"original": model, "pruned": T5ForConditionalGeneration.from_pretrained(options.out)}
seconds: dict[str, list[float]] = {name: [] for name in models}
with torch.no_grad():
    for batch in held_out:
        for name, each in models.items():
            seconds[name].append(timeit.timeit(partial(each, **batch), number=1))
    for name, each in models.items():
        loss = statistics.fmean(each(**batch).loss.item() for batch in held_out)
        print(
            f"{name:>8}: {4 * each.num_parameters() / 1e6:.0f} MB, held-out loss {loss:.3f}, "
            f"{1e3 * statistics.median(seconds[name]):.0f} ms for a batch"
        )
