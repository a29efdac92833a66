"""Whatever our parsers are given, the outcome is a Dataset or an InputError."""

import copy
import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sharktank_like as stl
from sharktank_like.checkpoints.gguf.files import read_parts
from sharktank_like.checkpoints.gguf.model import read_model
from sharktank_like.checkpoints.writing.compressed_folder import write_compressed_tensors
from sharktank_like.support import irpa
from tests.helpers import families
from tests.helpers.common import FIXTURES, edited_copy
from tests.helpers.gguf_files import write_family

seeded = settings(
    max_examples=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

NUMBERS = [-1, 0, 1, 2, 3, 7, 64, 2**24, 2**70, 10**400, 0.5, 1e-320, 1e308, float("nan")]
WORDS = ["", "x", "re:(", "yarn", "llama3", "linear", "group", "block", "int", "float32"]
SCALARS = st.sampled_from([None, True, False, *NUMBERS, *WORDS])
VALUES = st.one_of(
    SCALARS,
    st.recursive(
        SCALARS,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner),
        max_leaves=3,
    ),
)
FAMILIES = [
    "qwen3, window per layer, biases, yarn",
    "qwen3_moe",
    "llama4",
    "falcon, new decoder",
    "gptj",
    "bloom",
    "qwen",
    "baichuan, 2, 13B",
    "internlm",
]


def paths_in(value, path=()):
    """Of a long list, only the first items."""
    if isinstance(value, dict):
        keys = list(value)
    else:
        keys = range(min(len(value), 2)) if isinstance(value, list) else ()
    return [each for key in keys for each in [(*path, key), *paths_in(value[key], (*path, key))]]


def mutated(data, original):
    """A copy of a JSON object, with one or two values replaced or taken out."""
    result = copy.deepcopy(original)
    for _ in range(data.draw(st.integers(1, 2))):
        *parents, key = data.draw(st.sampled_from(paths_in(result) or [("x",)]))
        container = result
        for parent in parents:
            container = container[parent]
        container[key] = data.draw(VALUES)
        if data.draw(st.integers(0, 5)) == 5:
            del container[key]
    return result


def assert_read_or_refused(read, *arguments):
    try:
        assert isinstance(read(*arguments), stl.Dataset)
    except stl.InputError as error:
        assert 0 < len(str(error)) < 4000


def fuzz_config(folder, section=None):
    path = folder / "config.json"
    config = json.loads(path.read_text())

    @seeded
    @given(st.data())
    def check(data):
        changed = config | {section: mutated(data, config[section])} if section else None
        path.write_text(json.dumps(changed or mutated(data, config)))
        assert_read_or_refused(stl.load, folder)

    check()


@pytest.mark.parametrize("name", FAMILIES)
def test_values_of_a_config(name, tmp_path):
    fuzz_config(families.write(name, tmp_path))


@pytest.mark.parametrize("name", ["awq", "gptq_4_act_order", "modelopt", "quark", "quark_as_fp8"])
def test_values_of_a_quantization_config(name, tmp_path):
    fuzz_config(shutil.copytree(FIXTURES / name, tmp_path / name), "quantization_config")


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_values_of_a_compressed_tensors_config(scheme, tmp_path):
    write_compressed_tensors(stl.quantize(FIXTURES / "format_1/checkpoint", scheme), tmp_path)
    fuzz_config(tmp_path, "quantization_config")


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    write_family("qwen2, yarn", folder)
    return folder / "model.gguf"


@settings(seeded, max_examples=5 * seeded.max_examples)
@given(st.integers(4, 2500), st.binary(min_size=1, max_size=8), st.booleans())
def test_bytes_of_a_gguf_header(gguf_file, at, noise, is_inserted):
    data, path = bytearray(gguf_file.read_bytes()), gguf_file.with_name("damaged.gguf")
    data[at : at if is_inserted else at + len(noise)] = noise
    path.unlink(missing_ok=True)  # an earlier example may still have it mapped
    path.write_bytes(data)
    assert_read_or_refused(stl.load, path)


@settings(seeded, max_examples=5 * seeded.max_examples)
@given(st.data())
def test_values_of_gguf_metadata(gguf_file, data):
    metadata, tensors = read_parts(gguf_file)
    tokenizer = {"model": "gpt2", "pre": "qwen2", "tokens": ["a", "b", "ab", "</s>"]}
    tokenizer |= {"merges": ["a b"], "token_type": [1, 1, 1, 3], "eos_token_id": 3}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    metadata |= {"tokenizer.chat_template": "", "general.sampling.temp": 0.5}
    assert_read_or_refused(read_model, mutated(data, metadata), tensors, gguf_file)


@pytest.mark.parametrize("index", ["DATASET", "INFERENCE_TENSORS"])
@pytest.mark.parametrize(
    "name", ["sharktank/sharktank_dataset", "sharktank_gguf/blocks", "sharktank_gguf/llama"]
)
def test_records_of_a_sharktank_dataset(name, index, tmp_path):
    entries = irpa.read(FIXTURES / f"{name}.irpa")
    entry = entries.pop(f"__AMD_SHARK_{index}__")
    records = json.loads(entry.read().tobytes())

    @seeded
    @given(st.data())
    def check(data):
        changed = irpa.Entry.of_text(entry.name, json.dumps(mutated(data, records)))
        irpa.write(tmp_path / "m.irpa", [changed, *entries.values()], "")
        assert_read_or_refused(stl.load, tmp_path / "m.irpa")

    check()


@pytest.mark.parametrize(
    "config",
    [
        {"rms_norm_eps": 10**400},
        {"rope_scaling": {"rope_type": "yarn", "factor": 1e308}},
        {"rope_scaling": {"rope_type": "yarn", "beta_fast": 1e308}},
        {"rope_scaling": {"rope_type": "yarn", "beta_slow": 1e-320}},
    ],
    ids=["epsilon", "factor", "beta_fast", "beta_slow"],
)
def test_a_number_past_float32_is_named(llama, config, tmp_path):
    with pytest.raises(stl.InputError, match="that float32 can hold"):
        stl.load(edited_copy(llama, tmp_path / "m", config))


@pytest.mark.parametrize("fields", [{"tokens": [[]]}, {"token_type": 1}, {"eos_token_id": []}])
def test_end_tokens_of_the_wrong_type_are_named(gguf_file, fields):
    metadata, tensors = read_parts(gguf_file)
    metadata |= {f"tokenizer.ggml.{k}": v for k, v in ({"tokens": ["a"]} | fields).items()}
    with pytest.raises(stl.InputError, match="tokenizer is damaged"):
        read_model(metadata, tensors, gguf_file)
