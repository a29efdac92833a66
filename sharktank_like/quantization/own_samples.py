"""Samples that a model writes itself, for when there is no text or too little."""

import itertools
from collections.abc import Sequence

import torch

from sharktank_like.models.decoder import Model
from sharktank_like.models.step import Step
from sharktank_like.ops.paging import Batch, LayerCache, LayerState
from sharktank_like.ops.registry import intercepting
from sharktank_like.quantization.passes import Weights, fast_dtype, logits_of, products
from sharktank_like.quantization.subgraphs import best_device, subgraphs_of
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import track

_OPENINGS = (
    "The",
    "In the",
    "def",
    "Once",
    "How do",
    "Scientists",
    "Problem: Let",
    "She",
    "According to",
    "import",
    "Chapter",
    "Dear",
    "Born in",
    "La",
    "Step 1",
    "Although",
)
"""Left to itself, a chat model would begin every sample alike."""
_CACHE_BYTES, _STRIDE = 2**30, 32


@torch.no_grad()
def write_samples(model: Model, count: int, length: int, seed: int = 0) -> list[list[int]]:
    """Draws each token as the model predicts it. A sample goes on past an end token."""
    generator = torch.Generator().manual_seed(seed)
    openings = list(itertools.islice(itertools.cycle(_openings(model, count, generator)), count))
    layers = (block.page_geometry(1, length) for block in model.decoder.blocks)
    row_bytes = torch.float32.itemsize * sum(layer.page_elements for layer in layers)
    rows, weights = max(1, _CACHE_BYTES // row_bytes), Weights(model, fast_dtype(), is_reused=True)
    batches = (openings[start : start + rows] for start in range(0, count, rows))
    return [ids for batch in batches for ids in _write(model, weights, batch, length, generator)]


def _openings(model: Model, count: int, generator: torch.Generator) -> list[list[int]]:
    size, tokenizer = model.decoder.vocabulary_size, model.tokenizer
    encoded = map(tokenizer.encode, _OPENINGS) if tokenizer else ()
    known = [tokens for tokens in encoded if tokens and max(tokens) < size]
    return known or torch.randint(size, (count, 1), generator=generator).tolist()


def _write(
    model: Model,
    weights: Weights,
    openings: Sequence[list[int]],
    length: int,
    generator: torch.Generator,
) -> list[list[int]]:
    decoder, rows, device = model.decoder, len(openings), best_device()
    *blocks, head = subgraphs_of(decoder)
    caches, tables = list[LayerCache | LayerState](), []
    for block in decoder.blocks:
        columns = 1 if block.attention.delta_rule else -(-length // _STRIDE)
        tables.append(torch.arange(rows * columns, device=device).view(rows, columns))
        shape, owner = block.page_geometry(1, _STRIDE), block.attention.shares_kv_with
        pages = torch.empty(rows * columns, shape.page_elements, device=device)
        caches.append(shape.layer_in(pages, 0) if owner is None else caches[owner])
    samples = [opening[:length] for opening in openings]
    for position in track(range(length - 1), "Writing samples"):
        tokens = torch.tensor([[sample[position]] for sample in samples])
        at = torch.full([rows], position)
        x = decoder.embed(tokens, model.theta, Step(Batch(at, at + 1, at[:, None])), torch.float32)
        x, at, tokens = x.to(device), at.to(device), tokens.to(device)
        embedded = x
        with intercepting(products("", None)):
            for index, block in enumerate(decoder.blocks):
                batch = Batch(at, at + 1, tables[index])
                step = Step(batch, caches[index], tokens=tokens, embedded=embedded)
                x = block(x, weights(blocks[index]), step)
        totals = logits_of(model, weights(head), x)[:, 0].softmax(-1).cumsum(-1).cpu()
        if not totals[:, -1].isfinite().all():
            raise InputError("the model's logits are not finite; the weights are damaged")
        lots = torch.rand(rows, 1, generator=generator) * totals[:, -1:]
        for sample, drawn in zip(samples, torch.searchsorted(totals, lots).tolist(), strict=True):
            if len(sample) == position + 1:
                sample += drawn
    return samples
