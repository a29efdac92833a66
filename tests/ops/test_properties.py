"""Every op's kernels against its definition, over random shapes, types, layouts and options.

Compiling is what takes the time, so each example is one layer with many ops in it.
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.models.step import Step
from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.checks import FLOATS
from sharktank_like.ops.experts import Groups, Weighting
from sharktank_like.ops.paging import Batch, LayerCache, PageGeometry, StateGeometry
from sharktank_like.ops.registry import Op
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.types.quantizers import CODE_TYPES
from sharktank_like.validation.layer import run_layer
from sharktank_like.validation.local import LocalComparison
from sharktank_like.validation.report import Findings
from sharktank_like.validation.tolerances import unwritten_cache
from tests.helpers.common import FP8, slow_but
from tests.helpers.layouts import LAYOUTS, random_tensor

BACKENDS = {"cpu": ("cpu", None), "gpu": ("gfx950", "portable"), "triton": ("sm_90", "triton")}
QUANTIZERS = st.one_of(
    st.none(),
    st.builds(
        stl.DynamicScaledQuantizer,
        dtype=st.sampled_from(CODE_TYPES),
        per=st.sampled_from(["token", "tensor"]),
        amax_bound=st.sampled_from([None, 2.0]),
    ),
    st.builds(stl.StaticScaledQuantizer, scale=st.just(0.03), dtype=st.sampled_from(CODE_TYPES)),
)


def sizes(most):
    """Hypothesis favours small integers, and large ones reach more of a kernel."""
    return st.sampled_from(range(1, most + 1))


def optional(strategy):
    return st.none() | strategy


ROWS = st.lists(sizes(9), max_size=3).map(tuple)
SEQUENCES = st.lists(
    st.tuples(st.sampled_from(range(150)), st.integers(0, 3)), min_size=1, max_size=3
).map(tuple)


@dataclass(frozen=True)
class Tokenwise:
    rows: tuple[int, ...]
    groups: int
    size: int
    dtype: torch.dtype
    other_dtype: torch.dtype
    activation: str
    weighting: str
    k: int
    centred: bool
    has_bias: bool
    is_gated: bool
    quantizer: object

    def inputs(self):
        width = self.groups * self.size
        leaves = {"weight": torch.randn(self.size), "bias": torch.randn(self.size)}
        leaves |= {"factors": torch.randn(width), "q": self.quantizer}
        leaves |= {"a": torch.randn(width, width), "b": torch.randn(self.k, width)}
        leaves |= {name: leaves[name].to(self.dtype) for name in "ab"}
        return leaves, {"x": torch.randn(*self.rows, width).to(self.dtype)}, None

    def __call__(self, x, theta, step):
        tap, k = step.tap, min(self.k, x.shape[-1])
        # These two are some columns of a wider tensor, which every kernel has to allow for.
        y, shares = ops.fused_linear(x, [theta.tensor("a"), theta.tensor("b")], [None, None])
        y, shares = tap("y", y), tap("shares", shares)
        other = tap("convert", ops.convert(y, self.other_dtype))
        total = tap("add", ops.add(x, other))
        bias = theta.tensor("bias") if self.has_bias else None
        tap("norm", ops.norm(total, theta.tensor("weight"), bias, 1e-2, self.centred))
        tap("maximum", ops.maximum(x, y))
        tap("activate", ops.activate(x, other if self.is_gated else None, self.activation))
        tap("scale_channels", ops.scale_channels(y, theta.tensor("factors")))
        tap("concatenate", ops.concatenate(x, [shares, y]))
        largest = tap("token_amax", ops.token_amax(y))
        tap("amax", ops.amax(y))
        if self.quantizer is not None:
            tap("quantize", ops.quantize(y, theta.tensor("q"), largest if self.is_gated else None))
        for name, result in zip(("values", "indices"), ops.top_k(y, k), strict=True):
            tap(name, result)
        for name, result in zip(("route", "experts"), ops.route(y, k, self.weighting), strict=True):
            tap(name, result)
        copies = tap("spread", ops.spread(y, self.k, shares if self.is_gated else None))
        return ops.mix(copies, shares if self.has_bias else None)


@dataclass(frozen=True)
class Gating:
    rows: tuple[int, ...]
    heads: int
    size: int
    k: int
    cap: float | None
    dtype: torch.dtype

    def inputs(self):
        width = self.heads * self.size
        leaves = {"factors": torch.randn(width), "biases": torch.randn(width, width)}
        matrices = {"a": (width, width), "b": (3, width), "heads": (self.heads, 5, self.size)}
        leaves |= {name: torch.randn(shape).to(self.dtype) for name, shape in matrices.items()}
        return leaves, {"x": torch.randn(2, *self.rows, width).to(self.dtype)}, None

    def __call__(self, x, theta, step):
        tap, factors, k = step.tap, theta.tensor("factors"), min(self.k, self.size)
        _, y = ops.fused_linear(x, [theta.tensor("b"), theta.tensor("a")], [None, None])
        y, logit = tap("y", y), ops.token_amax(x)
        tap("scale", ops.scale(y, 0.7, self.cap))
        tap("gate", ops.gate(y, x))
        tap("token_gate", ops.gate(y, logit))
        tap("clamped_swiglu", ops.clamped_swiglu(y, x, 1.7, 1.5))
        tap("normalize", ops.normalize(y, tap("squares", ops.mean_square(y, 9)), factors, 1e-2))
        tap("head_linear", ops.head_linear(y, theta.tensor("heads")))
        scores = tap("biased_scores", ops.biased_scores(x, factors))
        scores = ops.limit_groups(scores, Groups(self.heads, 1, min(2, self.size)))
        weights, experts = ops.route(x, k, "sigmoid_normalized", scores, 2.5, factors)
        tap("route", weights)
        copies = ops.expert_bias(ops.spread(y, k), experts, theta.tensor("biases"))
        return ops.keep_rows(tap("expert_bias", copies), ops.renumber(experts, 1), self.size)


@dataclass(frozen=True)
class Recurrent:
    sequences: tuple[tuple[int, int], ...]
    """As in `Paged`."""
    length: int
    keys: tuple[int, int]
    """Their heads, and a head's size."""
    group: int
    value_dim: int
    history: int
    dtype: torch.dtype

    def inputs(self):
        (heads, dim), count = self.keys, len(self.sequences)
        shape = StateGeometry(1, heads * self.group, heads, dim, self.value_dim, self.history)
        starts, padding = map(torch.tensor, zip(*self.sequences, strict=True))
        table = 1 + torch.randperm(count)[:, None]
        batch = Batch(starts, starts + (self.length - padding).clamp(min=0), table)
        leaves = {"taps": torch.randn(shape.channels, self.history + 1)}
        leaves |= {"rates": -torch.rand(shape.head_count), "biases": torch.randn(shape.head_count)}
        for name in "ab":
            leaves[name] = (torch.randn(shape.head_count, shape.channels) / 4).to(self.dtype)
        x = torch.randn(count, self.length, shape.channels).to(self.dtype)
        pages = torch.randn(1 + count, shape.page_elements)
        return leaves, {"x": x, **batch._asdict(), "cache": pages}, shape

    def __call__(self, x, theta, step):
        tap, (taps, rates, biases) = step.tap, map(theta.tensor, ("taps", "rates", "biases"))
        a, b = ops.fused_linear(x, [theta.tensor("a"), theta.tensor("b")], [None, None])
        a, b, y = tap("a", a), tap("b", b), tap("conv", ops.causal_conv(x, taps, *step.state()))
        return ops.delta_rule(y, a, b, rates, biases, *step.state())


@dataclass(frozen=True)
class Products:
    rows: tuple[int, ...]
    layout: object
    depth: int
    start: int
    outputs: tuple[int, ...]
    experts: int
    k: int
    first_token: int
    dtype: torch.dtype
    quantizer: object

    def weight(self, *leading, seed):
        """A part of a wider one, as sharding makes."""
        shape = (*leading, self.start + self.depth)
        if self.layout is None:
            whole = stl.PrimitiveTensor((torch.randn(shape) * self.depth**-0.5).to(self.dtype))
        else:
            whole = random_tensor(self.layout, shape, seed)
        return whole.narrow(-1, range(self.start, shape[-1]))

    def inputs(self):
        leaves = {f"w{n}": self.weight(count, seed=n) for n, count in enumerate(self.outputs)}
        leaves |= {"bias": torch.randn(self.outputs[-1]), "q": self.quantizer}
        leaves |= {"stack": self.weight(self.experts, self.outputs[0], seed=7)}
        leaves |= {"router": torch.randn(self.experts, self.depth).to(self.dtype)}
        return leaves, {"x": torch.randn(*self.rows, self.depth).to(self.dtype)}, None

    def __call__(self, x, theta, step):
        tap, quantizer, k = step.tap, theta.optional_tensor("q"), min(self.k, self.experts)
        weights = [theta.tensor(f"w{n}") for n in range(len(self.outputs))]
        biases = [None] * (len(weights) - 1) + [theta.tensor("bias")]
        for number, y in enumerate(ops.fused_linear(x, weights, biases, quantizer)):
            tap(f"fused_linear{number}", y)
        experts = ops.top_k(tap("linear", ops.linear(x, theta.tensor("router"))), k)[1]
        tap("embedding", ops.embedding(experts, weights[0], x.dtype, self.first_token))
        return ops.expert_linear(ops.spread(x, k), experts, [theta.tensor("stack")], quantizer)[0]


@dataclass(frozen=True)
class Paged:
    sequences: tuple[tuple[int, int], ...]
    """For each: how many tokens the cache holds, and how many of the new ones are padding."""
    length: int
    geometry: PageGeometry
    group: int
    rotated: int
    dtype: torch.dtype
    codes: torch.dtype | None
    window: int | None
    chunk: int | None
    has_slopes: bool
    temperature: Temperature | None

    def inputs(self):
        shape, count = self.geometry, len(self.sequences)
        starts, padding = map(torch.tensor, zip(*self.sequences, strict=True))
        columns = -(-(int(starts.max()) + self.length) // shape.stride)
        table = 1 + torch.randperm(count * columns).view(count, columns)
        batch = Batch(starts, starts + (self.length - padding).clamp(min=0), table)
        keys = shape.kv_head_count * shape.head_dim
        leaves = {
            name: (torch.randn(keys, keys * self.group) / keys).to(self.dtype) for name in "kv"
        }
        for name in ("k_scale", "v_scale") if self.codes else ():
            scales = 0.03 + torch.rand(shape.kv_head_count) / 50
            leaves[name] = stl.StaticScaledQuantizer(scale=scales, dtype=self.codes)
        pages = unwritten_cache((1 + table.numel(), shape.page_elements), self.codes or self.dtype)
        history = torch.randn(2, count, int(starts.max()), keys)
        ops.cache_write(*history, self.cache(pages, leaves.get), Batch(starts * 0, starts, table))
        x = torch.randn(count, self.length, keys * self.group).to(self.dtype)
        return leaves, {"x": x, **batch._asdict(), "cache": pages}, shape

    def cache(self, pages, leaf):
        quantizers = (leaf("k_scale"), leaf("v_scale")) if self.codes else ()
        return LayerCache(pages, self.geometry, 0, quantizers)

    def __call__(self, x, theta, step):
        tap, batch, dim = step.tap, step.batch, self.geometry.head_dim
        cache = self.cache(step.cache.pages, theta.tensor)
        k, v = ops.fused_linear(x, [theta.tensor("k"), theta.tensor("v")], [None, None])
        k, v = tap("k", k), tap("v", v)
        frequencies = [0.7**n for n in range(min(self.rotated, dim // 2))]
        q = tap("rotary_q", ops.rotary(x, batch, frequencies, dim, 1.1))
        k = tap("rotary_k", ops.rotary(k, batch, frequencies, dim, 1.1))
        ops.cache_write(k, v, cache, batch)
        tap("amax", ops.amax(v, batch))
        tap("last_token", ops.last_token(v, batch))
        # Only the shape of the tokens counts, so any int64 matrix can stand for them.
        tap("positions", ops.positions(batch.page_ids, batch))
        slopes = [0.5**head for head in range(x.shape[-1] // dim)] if self.has_slopes else None
        options = self.window, self.chunk, slopes, self.temperature
        return ops.paged_attention(q, cache, batch, dim**-0.5, *options)


CASES = {
    "tokenwise": st.builds(
        Tokenwise,
        rows=ROWS,
        groups=sizes(3),
        size=sizes(70),
        dtype=st.sampled_from(FLOATS),
        other_dtype=st.sampled_from(FLOATS),
        activation=st.sampled_from(get_args(Activation)),
        weighting=st.sampled_from(get_args(Weighting)),
        k=sizes(3),
        quantizer=QUANTIZERS,
    ),
    "gating": st.builds(
        Gating,
        rows=ROWS,
        heads=sizes(4),
        size=sizes(20),
        k=sizes(3),
        cap=st.sampled_from([None, 2.0]),
        dtype=st.sampled_from(FLOATS),
    ),
    "recurrent": st.builds(
        Recurrent,
        sequences=SEQUENCES,
        length=st.just(1) | sizes(40),
        keys=st.tuples(sizes(3), sizes(20)),
        group=sizes(3),
        value_dim=sizes(20),
        history=sizes(4),
        dtype=st.sampled_from(FLOATS),
    ),
    "products": st.builds(
        Products,
        rows=ROWS,
        layout=st.sampled_from([None, *LAYOUTS]),
        depth=sizes(300),
        start=st.sampled_from([0, 16, 37, 116]),
        outputs=st.lists(sizes(70), min_size=1, max_size=3).map(tuple),
        experts=sizes(5),
        k=sizes(2),
        first_token=st.integers(0, 2),
        dtype=st.sampled_from(FLOATS),
        quantizer=QUANTIZERS,
    ),
    "paged": st.builds(
        Paged,
        sequences=SEQUENCES,
        length=st.just(1) | sizes(40),
        geometry=st.builds(
            PageGeometry,
            st.just(1),
            sizes(3),
            st.sampled_from(range(2, 41)),
            st.sampled_from([16, 32, 48]),
        ),
        group=sizes(4),
        rotated=sizes(20),
        dtype=st.sampled_from(FLOATS),
        codes=st.sampled_from([None, FP8, torch.int8]),
        window=optional(sizes(60)),
        chunk=optional(sizes(60)),
        temperature=optional(st.builds(Temperature, st.just(0.3), sizes(20))),
    ),
}


def examples(count):
    """Shrinking a failure would take hundreds of compiles."""
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )


def prepared(case):
    torch.manual_seed(0)
    leaves, arguments, geometry = case.inputs()
    theta = stl.Theta({name: leaf for name, leaf in leaves.items() if leaf is not None})
    if geometry is None:
        return theta, arguments, Step()
    batch = Batch(*(arguments[name] for name in Batch._fields))
    return theta, arguments, Step(batch, geometry.layer_in(arguments["cache"].clone(), 0))


def compare(case, backend):
    """As validation does: eager takes each step from the kernels' own result of the last."""
    theta, arguments, step = prepared(case)
    x, geometry, findings = arguments["x"], step.cache and step.cache.geometry, Findings()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        observed = run_layer(case, theta, arguments, geometry, folder, folder, *BACKENDS[backend])
        operands = torch.float32 if backend == "cpu" else x.dtype
        comparison = LocalComparison(findings, observed, "layer", None, operands)
        tap = comparison.tap("layer")
        tap("result", case(x, theta, replace(step, tap=tap)))
        if step.cache is not None:
            comparison.check_cache("layer", 0, step.cache)
    report = findings.report()
    assert report.passed, report


@pytest.mark.parametrize("count", [2, pytest.param(6, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", slow_but(["tokenwise", "products", "paged"], CASES))
def test_kernels_match_their_definitions(kind, backend, count):
    @examples(count)
    @given(CASES[kind])
    def check(case):
        compare(case, backend)

    check()


class Forgetful(Recurrent):
    """All keys are nearly one, and some heads forget nothing while others forget all at once."""

    def inputs(self):
        leaves, arguments, shape = super().inputs()
        arguments["x"] = 1 + arguments["x"] / 100
        leaves |= {"rates": -torch.tensor([1e-6, 1e-2, 1, 3e3]), "b": leaves["b"].abs()}
        return leaves, arguments, shape


def test_chunks_of_the_delta_rule_stay_exact_where_tokens_depend_most_on_each_other():
    compare(Forgetful(((0, 0), (5, 9)), 50, (2, 20), 2, 18, 3, torch.bfloat16), "triton")


def test_the_cases_call_every_op(monkeypatch):
    called, call = set(), Op.__call__
    monkeypatch.setattr(Op, "__call__", lambda op, *a: called.add(op.name) or call(op, *a))

    @examples(60)
    @given(st.one_of(*CASES.values()))
    def run_eager(case):
        theta, arguments, step = prepared(case)
        case(arguments["x"], theta, step)

    run_eager()
    # linear is fused_linear for one weight. attend has no portable kernel, and its own tests.
    assert called == set(ops.__all__) - {"linear", "attend"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_infinities_and_nan_rank_as_in_torch(backend, tmp_path):
    inf, nan = float("inf"), float("nan")
    x = torch.tensor([[-inf, 1, -inf, inf, -inf], [-inf] * 5, [2, nan, 2, 3, 0], [0, 0, 1, 1, 1]])

    def layer(x, theta, step):
        step.tap("indices", ops.top_k(x, 4)[1])
        step.tap("maximum", ops.maximum(x, ops.top_k(x, 5)[0]))
        return ops.top_k(x, 4)[0]

    seen = run_layer(layer, stl.Theta({}), {"x": x}, None, tmp_path, tmp_path, *BACKENDS[backend])
    (values, indices), without_nan = ops.top_k(x, 4), [0, 1, 3]
    assert seen.tap("result")[without_nan].equal(values[without_nan])
    assert seen.tap("indices")[without_nan].equal(indices[without_nan])
    assert seen.tap("result")[2, 0].isnan()
    assert seen.tap("maximum")[2, :2].isnan().all()
