"""The same work in torch, replayed from CUDA graphs, so that Python's time does not count."""

import re

import numpy as np
import torch
from torch.nn import functional

from benchmarks.gpu_speed.reference import Weights


class Peers:
    """Each method gives a function that does the work, and returns once the GPU has finished."""

    def __init__(self, device: str, weights: Weights, description: dict, config: dict) -> None:
        self.device, self.weights, self.description = torch.device(device), weights, description
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        nodes = ("attn_norm", "attn_q", "attn_output", "ffn_norm", "ffn_gate", "ffn_down")
        self.blocks = [
            {node: self._load(f"blk.{block}.{node}") for node in nodes}
            for block in range(config["num_hidden_layers"])
        ]
        self.ends = {node: self._load(node) for node in ("token_embd", "output_norm", "output")}
        shape = (len(self.blocks), 2, 1, self.kv_heads, description["tokens"] + 1)
        self.cache = self._random(*shape, description["head_dim"])

    def kernel(self, kernel: dict, count: int):
        """With its name. None for a kernel that torch has no counterpart of."""
        length = self.description["tokens"] if kernel["phase"] == "prefill" else 1
        if kernel["kernel"] == "attention":
            q = self._random(1, self.heads, length, self.description["head_dim"])
            return "flash attention", self._graph(
                lambda n: self._attend(q, n % len(self.blocks)), count
            )
        size = re.fullmatch(r"(?:linear|gemv)_\w+_\d+x(\d+)x(\d+)", kernel["kernel"])
        if size is None:
            return None
        shape = tuple(map(int, size.groups()))
        node = next(node for node, parts in self.blocks[0].items() if parts[0].shape == shape)
        x, copies = self._random(length, shape[1]), [block[node] for block in self.blocks]
        operands = self._operands(x, copies[0])
        name = "torch._scaled_mm" if len(operands) > 1 else "torch.mm"
        return name, self._graph(lambda n: multiply(operands, copies[n % len(copies)]), count)

    def model(self, tokens: np.ndarray, start: int):
        ids = torch.from_numpy(tokens).to(self.device)
        frequencies = torch.tensor(self.description["frequencies"], device=self.device)
        return self._graph(lambda _: self._forward(ids, start, frequencies), 1)

    def _forward(self, ids: torch.Tensor, start: int, frequencies: torch.Tensor) -> torch.Tensor:
        x, stop = self.ends["token_embd"][0][ids], start + len(ids)
        angles = torch.arange(start, stop, device=self.device)[:, None] * frequencies
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for number, block in enumerate(self.blocks):
            qkv = self._linear(self._norm(x, block["attn_norm"]), block["attn_q"])
            heads = qkv.unflatten(-1, (-1, self.description["head_dim"])).transpose(0, 1)[None]
            a, b = heads[:, : self.heads + self.kv_heads].chunk(2, -1)
            rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
            self.cache[number, 0, :, :, start:stop] = rotated[:, self.heads :]
            self.cache[number, 1, :, :, start:stop] = heads[:, -self.kv_heads :]
            attended = self._attend(rotated[:, : self.heads], number)[0].transpose(0, 1).flatten(1)
            x = x + self._linear(attended, block["attn_output"])
            gate, up = self._linear(self._norm(x, block["ffn_norm"]), block["ffn_gate"]).chunk(
                2, -1
            )
            x = x + self._linear(functional.silu(gate) * up, block["ffn_down"])
        return self._linear(self._norm(x[-1:], self.ends["output_norm"]), self.ends["output"])

    def _attend(self, q: torch.Tensor, block: int) -> torch.Tensor:
        is_prefill = q.shape[2] > 1
        k, v = self.cache[block, :, :, :, : q.shape[2] if is_prefill else None]
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_prefill, enable_gqa=True
        )

    def _norm(self, x: torch.Tensor, weight: list) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], weight[0], self.description["epsilon"])

    def _linear(self, x: torch.Tensor, weight: list) -> torch.Tensor:
        return multiply(self._operands(x, weight), weight)

    def _operands(self, x: torch.Tensor, weight: list) -> list:
        if len(weight) == 1:
            return [x]
        scale = x.abs().amax(-1, keepdim=True).float() / torch.finfo(weight[0].dtype).max
        return [(x / scale).to(weight[0].dtype), scale]

    def _load(self, node: str) -> list:
        parts = []
        for array in self.weights.of(node):
            data = torch.from_numpy(array.view(np.uint8)).to(self.device, copy=True)
            parts.append(data.view(getattr(torch, array.dtype.name)))
        return [parts[0].bfloat16()] if len(parts) == 1 else parts

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)

    def _graph(self, work, count: int):
        def repeat() -> torch.Tensor:
            for number in range(count):
                result = work(number)
            return result

        if self.device.type == "cpu":
            return repeat
        with torch.cuda.stream(torch.cuda.Stream()):  # libraries set themselves up outside a graph
            torch.cuda.synchronize()
            repeat()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = repeat()

        def replay(kept=work) -> torch.Tensor:  # a graph does not keep its inputs alive
            graph.replay()
            torch.cuda.synchronize()
            return result

        return replay


def multiply(x: list, weight: list) -> torch.Tensor:
    if len(weight) == 1:
        return x[0] @ weight[0].T
    return torch._scaled_mm(x[0], weight[0].T, x[1], weight[1][None], out_dtype=torch.bfloat16)
