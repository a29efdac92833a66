"""`ops.attend` and its kernels, against torch's own attention in f64."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.bundle.manifest import Port
from sharktank_like.export.compiler import compile_file
from sharktank_like.export.entries import EntryPoint
from sharktank_like.export.module import ModuleBuilder, kernel_sources, report_kernels
from sharktank_like.export.targets import choose_target
from sharktank_like.ops.emit.tracing import Library, Trace
from sharktank_like.ops.kernels.triton.chips import CHIPS
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.session import Program
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.validation.run_module import ProgramRunner
from sharktank_like.validation.stand_ins import StandIn
from tests.helpers.common import error, slow_but

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCES = {F32: 2e-6, F16: 6e-4, BF16: 5e-3}
LOWEST = torch.finfo(F32).min


@dataclass(frozen=True)
class Case:
    heads: int
    kv_heads: int
    dim: int
    sizes: tuple = ("N", "L", "S")
    """A letter is dynamic."""
    dtype: torch.dtype = F32
    mask: str | None = None
    """The axes that it has besides the keys, of N, H and L."""
    causal: bool = False
    fused: bool = False
    """Whether q, k and v are columns of one tensor, and a mask of fixed width of another."""

    def shapes(self, n, length, keys):
        q, kv = self.heads * self.dim, self.kv_heads * self.dim
        shapes = {"q": (n, length, q), "k": (n, keys, kv), "v": (n, keys, kv)}
        if self.fused:
            shapes = {"qkv": (n, length, 3 + q + 2 * kv)}
        if self.mask is not None:
            axes = {"N": n, "H": self.heads, "L": length}
            width = keys + 2 if self.fused and isinstance(self.sizes[2], int) else keys
            shapes["mask"] = (*(s if a in self.mask else 1 for a, s in axes.items()), width)
        return shapes

    def operands(self, given, narrow):
        mask, q, kv = given.get("mask"), self.heads * self.dim, self.kv_heads * self.dim
        if not self.fused:
            return given["q"], given["k"], given["v"], mask
        if mask is not None and isinstance(self.sizes[2], int):
            mask = narrow(mask, 1, self.sizes[2])
        parts = (3, q), (3 + q, kv), (3 + q + kv, kv)
        return *(narrow(given["qkv"], *part) for part in parts), mask

    def inputs(self, *sizes):
        torch.manual_seed(0)
        given = {name: torch.randn(shape) for name, shape in self.shapes(*sizes).items()}
        if self.mask is not None:
            mask = given["mask"]
            mask[torch.rand(mask.shape) < 0.2] = -torch.inf
            mask[torch.rand(mask.shape) < 0.2] = LOWEST
            rows = mask.flatten(0, 2)
            rows[1::5], rows[2::5], rows[3::5, :-2] = -torch.inf, LOWEST, -torch.inf
        return {name: x if name == "mask" else x.to(self.dtype) for name, x in given.items()}

    def call(self, given, narrow=lambda x, *columns: x.narrow(-1, *columns), op=ops.attend):
        q, k, v, mask = self.operands(given, narrow)
        return op(q, k, v, self.dim, self.dim**-0.5, mask, self.causal)

    def check(self, got, given):
        expected = self.call(given, op=reference)
        assert got.dtype == self.dtype
        assert not expected.any() or error(got, expected) < TOLERANCES[self.dtype]
        assert not got[expected == 0].any()


def reference(q, k, v, dim, scale, mask, causal):
    q, k, v = (x.double().unflatten(-1, (-1, dim)).transpose(1, 2) for x in (q, k, v))
    bias = torch.full((q.shape[2], k.shape[2]), -torch.inf if causal else 0.0).triu(1).double()
    bias = bias if mask is None else bias + mask
    result = functional.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    return result.transpose(1, 2).flatten(2)


def module_of(case, target):
    module = ModuleBuilder(choose_target(target, None), [stl.Theta({})], ["model"], 1)
    entry = EntryPoint("attend", module.library, is_probe=False)
    inputs = {
        name: entry.argument(Port(name, dtype_name(F32 if name == "mask" else case.dtype), shape))
        for name, shape in case.shapes(*case.sizes).items()
    }

    def body(rank, theta, step, given):
        return [case.call(given, lambda x, *columns: x.narrow(*columns))]

    (outputs,) = module.call(entry, "body", None, body, [inputs])
    module.add_entry(entry, {"y": outputs.results[0].buffer})
    return module


def compiled(case, target, folder):
    module, mlir, vmfb = module_of(case, target), folder / "a.mlir", folder / "a.vmfb"
    module.write_mlir(mlir, for_stand_ins=True)
    stand_in = StandIn(kernel_sources([module]))
    stand_in.compile(mlir, vmfb)
    runner = ProgramRunner(Program(vmfb, {}, stand_in.placement(Placement()).on_cpu(1)), {}, folder)

    def run(given):
        with stand_in.serving():
            result = runner.run("attend", module.signatures["attend"], given)["y"].load()
        assert not stand_in.take_strays()
        return result

    return run


CASES = {
    "plain": Case(2, 2, 32),
    "grouped, causal, every axis masked": Case(4, 2, 23, mask="NHL", causal=True),
    "fused, padding": Case(3, 1, 8, ("N", "L", "L"), F16, mask="N", fused=True),
    "fixed, fused, a bias": Case(2, 2, 20, (2, 197, 197), BF16, mask="HL", fused=True),
    "a large head": Case(2, 1, 256, (1, "L", "S"), causal=True),
    "one query": Case(2, 2, 64, ("N", 1, "S"), mask="NH"),
    "one key": Case(2, 2, 3, (2, "L", 1), mask="L"),
    "a head of one": Case(5, 5, 1, (3, 7, 401), F16, mask=""),
    "fixed, causal, fewer keys": Case(2, 1, 72, (1, 230, 200), BF16, causal=True),
    "fixed, whole tiles": Case(2, 2, 128, (2, 128, 256), F16, mask="NL"),
    "a larger head": Case(1, 1, 300, dtype=BF16, mask="NL"),
    "long": Case(1, 1, 64, (1, 1500, 1500)),
}
QUICK = list(CASES)[:5]
SIZES = [(1, 1, 1), (3, 7, 5), (2, 33, 401), (1, 211, 197)]


def sizes_for(case):
    """A letter has one value, wherever it stands."""
    chosen = (dict(zip("NLS", sizes, strict=True)) for sizes in SIZES)
    return dict.fromkeys(tuple(c.get(size, size) for size in case.sizes) for c in chosen)


def check_at_every_size(case, run):
    for sizes in sizes_for(case):
        given = case.inputs(*sizes)
        case.check(run(given), given)


@pytest.mark.parametrize("name", slow_but(QUICK, CASES))
def test_the_definition(name):
    check_at_every_size(CASES[name], CASES[name].call)


@pytest.mark.parametrize("target", slow_but(["cpu", "sm_90"], ["cpu", "sm_90", "gfx942"]))
@pytest.mark.parametrize("name", slow_but(QUICK, CASES))
def test_a_kernel(name, target, tmp_path):
    check_at_every_size(CASES[name], compiled(CASES[name], target, tmp_path))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_large_scores_stay_finite_and_nan_stays_in_its_row(target, tmp_path):
    case = Case(1, 1, 16, (1, 20, 300), F16)
    given = case.inputs(*case.sizes)
    given["q"] *= 300
    given["k"] *= 300
    expected = case.call(given, op=reference)
    given["q"][0, 0, 0] = torch.nan
    got = compiled(case, target, tmp_path)(given)
    assert got[0, 0].isnan().all()
    assert error(got[0, 1:], expected[0, 1:]) < TOLERANCES[F16]


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_the_tile_of_avx_512(name, tmp_path, monkeypatch):
    """The kernel names no instruction, so any processor can run it."""
    for file in ("dispatch", "unpaged"):
        where = f"sharktank_like.ops.kernels.cpu.{file}.register_tile"
        monkeypatch.setattr(where, lambda target: (32, 8))
    check_at_every_size(CASES[name], compiled(CASES[name], "cpu", tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu:znver4", "cpu:neoverse-n1", "cpu:x86-64-v2"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_other_processors_have_room_on_the_stack(dim, target, tmp_path):
    module = module_of(Case(2, 1, dim, dtype=BF16, mask="NHL", causal=True), target)
    module.write_mlir(tmp_path / "a.mlir")
    compile_file(tmp_path / "a.mlir", tmp_path / "a.vmfb", module.library.target.flags)


ON_GPUS = {
    "BERT": Case(12, 12, 32, ("N", "L", "L"), F16, mask="NL"),
    "ViT": Case(12, 12, 64, ("N", 197, 197), BF16),
    "T5": Case(8, 8, 64, dtype=BF16, mask="NHL"),
    "a decoder": Case(8, 2, 128, dtype=F16, mask="N", causal=True),
    "an odd head": Case(4, 4, 72, dtype=F16, mask="NL"),
    "a large head": Case(4, 1, 256, dtype=BF16, mask="NL", causal=True),
    "one query": Case(4, 4, 64, ("N", 1, "S"), F16),
    "f32": Case(6, 6, 64, mask="NL"),
    "a large head in f32": Case(2, 2, 256, causal=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("name", ON_GPUS)
def test_machine_code(name, target, tmp_path):
    module = module_of(ON_GPUS[name], target)
    (code,) = module.write_mlir(tmp_path / "a.mlir").values()
    compile_file(tmp_path / "a.mlir", tmp_path / "a.vmfb", module.library.target.flags)
    assert code.spilled_bytes == 0
    assert code.matrix_instructions or ON_GPUS[name].dtype == F32


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("target", CHIPS)
def test_every_chip_has_room_for_the_largest_head(target, dtype, tmp_path):
    assert module_of(Case(1, 1, 512, dtype=dtype, mask="L"), target).write_mlir(tmp_path / "a.mlir")


@pytest.mark.slow
def test_a_larger_head_is_lowered_from_the_definition(caplog):
    choices = report_kernels([module_of(Case(1, 1, 513), "h100")])
    (choice,) = (choice for choice in choices if choice.op == "attend")
    assert choice.drawback in caplog.text


@pytest.mark.slow
def test_torch_can_export_the_definition():
    case = CASES["grouped, causal, every axis masked"]

    class Module(torch.nn.Module):
        def forward(self, given):
            return case.call(given, op=ops.attend.definition)

    n, length, keys = torch.export.dims("n", "length", "keys")
    free = {"q": {0: n, 1: length}, "k": {0: n, 1: keys}, "v": {0: n, 1: keys}}
    free["mask"] = {0: n, 2: length, 3: keys}
    program = torch.export.export(Module(), (case.inputs(2, 5, 9),), dynamic_shapes=[free])
    given = case.inputs(3, 11, 6)
    case.check(program.run_decompositions().module()(given), given)


def attend(make, q=(2, 3, 8), k=(2, 5, 4), v=(2, 5, 4), mask=None, dtype=F32, **changes):
    arguments = {"head_dim": 4, "scale": 1.0, "mask": mask and make(mask, dtype=dtype)} | changes
    return ops.attend(make(q, dtype=F32), make(k, dtype=F32), make(v, dtype=F32), **arguments)


def symbols(target="cpu"):
    return Trace(Library(choose_target(target, None))).new


WRONG = {
    "needs 3 axes": {"q": (3, 8)},
    r"v is \[2, 6, 4\], which do not match": {"v": (2, 6, 4)},
    r"q is \[1, 3, 8\].* do not match": {"q": (1, 3, 8)},
    "not groups of heads of 3": {"head_dim": 3},
    "not groups of heads of 4": {"q": (2, 3, 6)},
    "head_dim should be": {"head_dim": 0},
    "scale should be a number": {"scale": None},
    "causal is one of": {"causal": "yes"},
    "needs 4 axes": {"mask": (3, 5)},
    r"does not fit \[2, 2, 3, 5\]": {"mask": (2, 2, 5, 3)},
    "mask is.* torch.int64": {"mask": (1, 1, 3, 5), "dtype": torch.int64},
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_call_is_refused_in_eager_and_at_export(message):
    for make in (torch.ones, symbols()):
        with pytest.raises(stl.InputError, match=message):
            attend(make, **WRONG[message])


@pytest.mark.parametrize("call", [{"mask": (1, 1, 3, 1)}, {"mask": (1, 1, 3, 5), "dtype": F16}])
def test_what_no_kernel_can_do_runs_eager_and_is_not_exported(call):
    assert attend(torch.ones, **call).shape == (2, 3, 8)
    with pytest.raises(stl.InputError, match="cannot be exported"):
        attend(symbols(), **call)


def test_there_is_no_portable_kernel():
    with pytest.raises(stl.InputError, match="no kernel for vulkan"):
        attend(symbols("vulkan"))
