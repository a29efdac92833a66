"""Random weights, and each step of a Llama in numpy, to check a probe's results against."""

import functools
import math
import re
import zlib

import ml_dtypes
import numpy as np

TOLERANCE = 1.5 * 2**-7  # as in `validate`: 1.5 units in the last place of a bfloat16
_POOL = 1_000_003  # a prime, so that no two rows of a matrix are alike
_FP8_SPREAD = 48


def dtype_of(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def random_array(name: str, dtype: str, shape, spread: float = 1, mean: float = 0) -> np.ndarray:
    count, generator = math.prod(shape), np.random.default_rng(zlib.crc32(name.encode()))
    pool = generator.normal(0, 1, min(count, _POOL)).clip(-4, 4) * spread + mean
    return np.resize(pool.astype(dtype_of(dtype)), shape)


class Weights:
    """A module's parameters. All blocks get the same values, which a GPU holds once for each."""

    def __init__(self, types: dict, frequencies: list[float]) -> None:
        self.types, self._frequencies = types, frequencies
        self.floats = functools.cache(self._floats)
        self._array = functools.cache(self._make)

    def array(self, name: str) -> np.ndarray:
        return self._array(re.sub(r"^blk\.\d+\.", "blk.0.", name))

    def of(self, node: str) -> list[np.ndarray]:
        """The weight that begins with this node's, and its scales if it has any."""
        found = [name for name in self.types if name.startswith(f"{node}.weight")]
        return [self.array(name) for name in sorted(found, key=lambda name: ":scales" in name)]

    def _floats(self, node: str) -> np.ndarray:
        weight, *scales = self.of(node)
        return weight.astype(np.float32) * (scales[0][:, None] if scales else 1)

    def _make(self, name: str) -> np.ndarray:
        dtype, shape = self.types[name].dtype, self.types[name].shape
        if "frequencies" in name:
            return np.array(self._frequencies, np.float32)
        if ":scales" in name:
            leaves = name.partition(":")[0]
            depth = max(
                t.shape[-1] for n, t in self.types.items() if n.startswith(f"{leaves}:float8")
            )
            size = depth**-0.5 / _FP8_SPREAD
            return random_array(name, dtype, shape, size / 10, size)
        if len(shape) == 1:
            return random_array(name, dtype, shape, 0.1, 1)
        return random_array(
            name, dtype, shape, _FP8_SPREAD if "float8" in dtype else shape[-1] ** -0.5
        )


class Reference:
    """Takes each step from the GPU's own result of the one before, as `validate` does."""

    def __init__(self, weights: Weights, description: dict, blocks: int) -> None:
        self.weights, self.description, self.blocks = weights, description, blocks
        self._history: dict[str, np.ndarray] = {}

    def errors(self, tokens: np.ndarray, start: int, tap) -> dict[str, float]:
        """By step. `tap` gives a result by name, as f32 [tokens, width]."""
        expected = {"token_embd": self.weights.of("token_embd")[0][tokens].astype(np.float32)}
        x = tap("token_embd")
        for block in range(self.blocks):
            own = self._block(x, start, f"blk.{block}.", tap)
            expected |= {f"blk.{block}.{name}": value for name, value in own.items()}
            x = tap(f"blk.{block}.ffn_residual")
        expected["output_norm"] = self._norm(x[-1:], "output_norm")
        expected["output"] = self._linear(tap("output_norm"), "output")
        return {name: worst_error(tap(name), value) for name, value in expected.items()}

    def _block(self, x: np.ndarray, start: int, prefix: str, tap) -> dict[str, np.ndarray]:
        def own(name: str) -> np.ndarray:
            return tap(prefix + name)

        def history(name: str) -> np.ndarray:
            earlier = self._history.get(prefix + name, own(name))[:start]
            whole = self._history[prefix + name] = np.concatenate([earlier, own(name)])
            return whole

        q_end = own("attn_q").shape[1]
        qkv = self._linear(own("attn_norm"), "blk.0.attn_q")
        q, k, v = np.split(qkv, [q_end, q_end + own("attn_k").shape[1]], 1)
        gate, up = np.split(self._linear(own("ffn_norm"), "blk.0.ffn_gate"), 2, 1)
        return {
            "attn_norm": self._norm(x, "blk.0.attn_norm"),
            "attn_q": q,
            "attn_k": k,
            "attn_v": v,
            "rotary_q": self._rotary(own("attn_q"), start),
            "rotary_k": self._rotary(own("attn_k"), start),
            "attention": self._attention(own("rotary_q"), history("rotary_k"), history("attn_v")),
            "attn_output": self._linear(own("attention"), "blk.0.attn_output"),
            "attn_residual": x + own("attn_output"),
            "ffn_norm": self._norm(own("attn_residual"), "blk.0.ffn_norm"),
            "ffn_gate": gate,
            "ffn_up": up,
            "ffn_hidden": own("ffn_gate") / (1 + np.exp(-own("ffn_gate"))) * own("ffn_up"),
            "ffn_down": self._linear(own("ffn_hidden"), "blk.0.ffn_down"),
            "ffn_residual": own("attn_residual") + own("ffn_down"),
        }

    def _norm(self, x: np.ndarray, node: str) -> np.ndarray:
        size = np.sqrt((x * x).mean(-1, keepdims=True) + self.description["epsilon"])
        return x / size * self.weights.floats(node)

    def _linear(self, x: np.ndarray, node: str) -> np.ndarray:
        if len(self.weights.of(node)) > 1:
            scale = np.abs(x).max(-1, keepdims=True) / np.float32(448)
            x = (x / scale).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(
                np.float32
            ) * scale
        return x @ self.weights.floats(node).T

    def _heads(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(len(x), -1, self.description["head_dim"])

    def _rotary(self, x: np.ndarray, start: int) -> np.ndarray:
        angles = np.arange(start, start + len(x))[:, None, None] * self.description["frequencies"]
        (a, b), cos, sin = np.split(self._heads(x), 2, -1), np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)

    def _attention(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        keys, values = (self._heads(x).repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = (
            self._heads(q).transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * keys.shape[-1] ** -0.5
        )
        scores = np.where(np.tri(len(q), len(k), len(k) - len(q), bool), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        means = weights / weights.sum(-1, keepdims=True) @ values.transpose(1, 0, 2)
        return means.transpose(1, 0, 2).reshape(q.shape)


def worst_error(got: np.ndarray, expected: np.ndarray) -> float:
    errors = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())
