"""Lets a bundle check itself on another machine, with neither its source nor torch.

Validation leaves its calls in the bundle, with eager torch's likeliest tokens at each position.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sharktank_like.bundle.example import read_example
from sharktank_like.bundle.folder import SELF_CHECK, Bundle, digest_of
from sharktank_like.bundle.manifest import FORWARD
from sharktank_like.bundle.pools import CACHE, Pool
from sharktank_like.bundle.publishing import SELF_CHECK_MARK, is_our_self_check
from sharktank_like.bundle.structure import labels_in
from sharktank_like.runtime.calls import Call, Kind, Scores
from sharktank_like.runtime.compiled import CompiledEngine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.module import CompiledModule, run_flat
from sharktank_like.support import records
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json
from sharktank_like.support.outputs import write_json
from sharktank_like.support.reporting import notice, track
from sharktank_like.validation.divergence import Array, is_conclusive, log_probabilities
from sharktank_like.validation.module_errors import CONCLUSIVE_BELOW, relative_error
from sharktank_like.validation.report import (
    AGAINST_EAGER,
    END_TO_END,
    OUTPUT_AGAINST_EAGER,
    Check,
    Report,
)

Table = tuple[tuple[int, ...], ...]

_TOKENS_KEPT = 32
_LEAST_REST = 1e-9  # below that, 1 minus a sum is rounding


@dataclass(frozen=True)
class Prediction:
    tokens: tuple[int, ...]
    log_probabilities: tuple[float, ...]

    @classmethod
    def of(cls, logits: Array) -> "Prediction":
        tokens = np.argsort(logits)[-_TOKENS_KEPT:]
        return cls(tuple(tokens.tolist()), tuple(log_probabilities(logits)[tokens].tolist()))

    def divergence(self, logits: Array, token_ids: Array | None) -> float:
        """The part of the KL divergence that the kept tokens show, which is at most the whole."""
        expected = np.exp(self.log_probabilities)
        if token_ids is None:  # all other tokens count as one
            got = np.exp(log_probabilities(logits)[list(self.tokens)])
            expected, got = (np.append(p, max(1 - p.sum(), _LEAST_REST)) for p in (expected, got))
        else:
            shared, ours, theirs = np.intersect1d(self.tokens, token_ids, return_indices=True)
            if len(shared) == 0:
                return math.inf
            expected = expected[ours]
            got = np.exp(log_probabilities(logits[theirs])) * expected.sum()
        with np.errstate(divide="ignore", invalid="ignore"):
            nats = np.where(expected > 0, expected * np.log(expected / got), 0).sum()
        return max(float(nats), 0) if np.isfinite(nats) else math.inf


@dataclass(frozen=True)
class RecordedCall:
    kind: Kind
    tokens: Table
    start_positions: tuple[int, ...]
    seq_lens: tuple[int, ...]
    page_ids: Table
    predictions: tuple[Prediction, ...]
    """For the positions that `live_rows` gives."""
    other_tables: dict[Pool, Table] = field(default_factory=dict)

    @classmethod
    def of(cls, call: Call, logits: Array) -> "RecordedCall":
        def rows(array: Any) -> Table:
            return tuple(map(tuple, array.tolist()))

        starts, lengths = tuple(call.start_positions.tolist()), tuple(call.seq_lens.tolist())
        arguments = rows(call.tokens), starts, lengths, rows(call.page_ids)
        others = {pool: rows(table) for pool, table in call.other_tables.items()}
        return cls(call.kind, *arguments, tuple(map(Prediction.of, logits)), others)

    @property
    def call(self) -> Call:
        arguments = self.tokens, self.start_positions, self.seq_lens, self.page_ids
        tokens, starts, lengths, pages = (np.array(each, np.int64) for each in arguments)
        others = {pool: np.array(table, np.int64) for pool, table in self.other_tables.items()}
        return Call(self.kind, tokens, starts, lengths, pages, others)


@dataclass(frozen=True)
class SelfCheck:
    passed: bool
    summary: str
    """Of the validation that made it."""
    modules: dict[str, str]
    archives: dict[str, str]
    """The SHA-256 of each file that was validated."""
    page_count: int
    calls: tuple[RecordedCall, ...]
    limits: dict[str, float]
    """By entry, on the mean divergence. For a torch module, by result, on its relative error."""
    other_page_counts: dict[Pool, int] = field(default_factory=dict)

    @property
    def page_counts(self) -> dict[Pool, int]:
        return {CACHE: self.page_count, **self.other_page_counts}

    @classmethod
    def read(cls, bundle: Bundle) -> "SelfCheck | None":
        path = bundle.folder / SELF_CHECK
        if not is_our_self_check(path):
            return None
        return records.from_json(cls, read_json(path).get(SELF_CHECK_MARK), str(path))

    def save(self, bundle: Bundle) -> None:
        path = bundle.folder / SELF_CHECK
        if path.exists() and not is_our_self_check(path):
            notice(f"{path} is somebody else's and stays, so the bundle cannot check itself")
        else:
            write_json(path, {SELF_CHECK_MARK: records.to_json(self)}, indent=None)


def archive_digests(bundle: Bundle) -> dict[str, str]:
    archives = [device.archive for device in bundle.manifest.devices]
    return {
        name: digest_of(bundle.folder / name) for name in track(archives, "Hashing the weights")
    }


def live_rows(call: Call, results: Array) -> Array:
    """One row for each position that has a result: [N, 1 or L, V] becomes [positions, V]."""
    return results[np.arange(results.shape[1]) < call.new_tokens[:, None]]


def check_by_itself(bundle: Bundle, placement: Placement) -> Report:
    bundle.require_compiled()
    record = SelfCheck.read(bundle)
    if record is None or not record.passed:
        raise InputError(
            f"{bundle.folder} has never passed validation, so it has nothing to check itself "
            "against; run `validate` once where its source is"
        )
    is_module = bundle.manifest.interface is not None
    loaded = (
        CompiledModule(bundle.folder, **vars(placement))
        if is_module
        else CompiledEngine(bundle, placement)
    )
    for name, digest in archive_digests(bundle).items():
        if digest != record.archives.get(name):
            raise InputError(f"{bundle.folder / name} has changed since it was validated")
    if isinstance(loaded, CompiledModule):
        checks = _call_again(record, loaded, bundle)
    else:
        checks = _replay(record, loaded, bundle)
    meaning = "its files are whole, and it runs on this device"
    if any(check.conclusive for check in checks):
        meaning = "its files are whole, and on this device it predicts what eager torch did"
    caveat = "This is the bundle's self-check. Comparing each step takes its source."
    return Report(tuple(checks), (caveat,), meaning)


def _call_again(record: SelfCheck, module: CompiledModule, bundle: Bundle) -> list[Check]:
    inputs, expected = read_example(bundle)
    labels, checks = labels_in(bundle.require_torch_module().result, "output"), []
    results = zip(run_flat(module, inputs), expected, record.limits.values(), strict=False)
    for number, (got, reference, limit) in enumerate(results):
        result, error = f"{labels[number]} {OUTPUT_AGAINST_EAGER}", relative_error(got, reference)
        checks.append(Check(END_TO_END, result, FORWARD, error, limit, limit < CONCLUSIVE_BELOW))
    return checks


def _replay(record: SelfCheck, engine: CompiledEngine, bundle: Bundle) -> list[Check]:
    for recorded in record.calls:
        _require_fit(recorded.call, record, engine, bundle)
    cache, found = engine.new_cache(record.page_counts), defaultdict[str, list[Any]](list)
    for recorded in track(record.calls, "Running the module"):
        scores = engine.run(recorded.call, cache)
        zeros = scores._replace(logits=np.zeros_like(scores.logits))
        pairs = zip(_divergences(recorded, scores), _divergences(recorded, zeros), strict=True)
        found[recorded.call.entry] += pairs
    checks = []
    for entry, rows in found.items():
        (nats, of_zeros), limit = np.mean(rows, 0).tolist(), record.limits[entry]
        checks.append(
            Check(END_TO_END, AGAINST_EAGER, entry, nats, limit, is_conclusive(limit, of_zeros))
        )
    return checks


def _require_fit(call: Call, record: SelfCheck, engine: CompiledEngine, bundle: Bundle) -> None:
    """Kernels trust their arguments."""
    limits = engine.limits
    bounds = (
        (call.tokens, limits.vocabulary_size - 1),
        *((table, record.page_counts.get(pool, 0) - 1) for pool, table in call.tables.items()),
        (call.start_positions, call.page_ids.shape[1] * limits.stride - call.tokens.shape[1]),
        (call.new_tokens, call.tokens.shape[1]),
    )
    is_inside = all(((values >= 0) & (values <= most)).all() for values, most in bounds)
    is_inside &= limits.pools.keys() <= call.tables.keys()
    if not is_inside or call.entry not in record.limits.keys() & bundle.manifest.entries:
        raise InputError(f"{bundle.folder / SELF_CHECK} is damaged, or is another bundle's")


def _divergences(recorded: RecordedCall, scores: Scores) -> list[float]:
    logits = live_rows(recorded.call, scores.logits)
    ids: Sequence[Array | None] = [None] * len(logits)
    if scores.token_ids is not None:
        ids = list(live_rows(recorded.call, scores.token_ids))
    rows = zip(recorded.predictions, logits, ids, strict=True)
    return [prediction.divergence(row, own_ids) for prediction, row, own_ids in rows]
