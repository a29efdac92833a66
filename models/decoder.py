"""The one decoder that every family translates into. Prefill and decode are the same forward."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.models.cache import cache_code_type
from sharktank_like.models.layers import Block, Norm
from sharktank_like.models.nodes import (
    LinearNode,
    Node,
    NormNode,
    PositionsNode,
    TableNode,
    checked,
)
from sharktank_like.models.pools import PagePlan
from sharktank_like.models.scope import Projection, Scope
from sharktank_like.models.step import Step
from sharktank_like.support import records
from sharktank_like.support.errors import InputError
from sharktank_like.support.flags import float_type_name
from sharktank_like.support.records import added
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import Tokenizer
from sharktank_like.types.dataset import NAME, SCHEME, TORCH_MODULE, Dataset
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.theta import Theta


@dataclass(frozen=True)
class Decoder:
    """The model's config, and its forward pass: `embed`, each of the `blocks`, `head`."""

    vocabulary_size: int
    width: int
    context_length: int
    blocks: tuple[Block, ...]
    norm: Norm
    learned_positions: bool = False
    """Whether a table with a row for each position is added to the embedding."""
    embedding_norm: bool = False
    embedding_factor: float = added(1.0)
    logit_factor: float = added(1.0)
    logit_cap: float | None = added(None)
    window_cache: bool = added(False)
    """Whether layers with a window have pages of their own, which adds to an entry's arguments."""
    short_context: int | None = added(None)
    """Up to this context, rotary does without its `long_divisors`."""

    def __post_init__(self) -> None:
        if not self.blocks:
            raise InputError("a model needs at least one block")
        self.page_plan().check()

    def for_context(self, length: int | None) -> "Decoder":
        """As it runs in a context of `length`, or of its usual one."""
        if length is not None and length > self.context_length:
            raise InputError(
                f"--max-seq-len {length} is past the model's context of {self.context_length}"
            )
        if self.short_context is None:
            return self
        if length is None:
            notice(
                f"the context is {self.short_context} tokens; --max-seq-len goes up to "
                f"{self.context_length}, with other rotary frequencies"
            )
        if length is None or length <= self.short_context:
            return replace(self, context_length=self.short_context, short_context=None)
        return replace(self, blocks=tuple(map(_for_long_context, self.blocks)), short_context=None)

    def embed(
        self, tokens: torch.Tensor, theta: Theta, step: Step, dtype: torch.dtype
    ) -> torch.Tensor:
        x = ops.embedding(tokens, theta.tensor("token_embd.weight"), dtype, step.first_token)
        if step.all_reduce is not None:  # one rank has the token's row, and the others add zeros
            x = step.all_reduce(ops.add, x)
        x = step.tap("token_embd", x)
        x = Scope(theta, step).scale(x, self.embedding_factor, "token_embd_scaled")
        if self.learned_positions:
            assert step.batch is not None
            table, positions = (
                theta.tensor("position_embd.weight"),
                ops.positions(tokens, step.batch),
            )
            x = step.tap("position_embd", ops.add(x, ops.embedding(positions, table, dtype)))
        return self.norm(x, theta, step, "token_embd_norm") if self.embedding_norm else x

    def head(self, x: torch.Tensor, theta: Theta, step: Step, *, every_token: bool) -> torch.Tensor:
        """f32 logits, for every token or only for each row's last."""
        if not every_token:
            assert step.batch is not None
            x = ops.last_token(x, step.batch)
        x = self.norm(x, theta, step, "output_norm")
        weight = theta.optional_tensor("output.weight") or theta.tensor("token_embd.weight")
        head = Projection.at(theta, "output", weight)
        scope = Scope(theta, step)
        (logits,) = scope.fused(x, [head], torch.float32)
        return scope.scale(logits, self.logit_factor, "logits", self.logit_cap)

    def nodes(self) -> dict[str, Node]:
        blocks = {
            f"blk.{index}.{name}": node
            for index, block in enumerate(self.blocks)
            for name, node in block.nodes(self.width).items()
        }
        embedding: dict[str, Node] = {"token_embd": TableNode(self.vocabulary_size, self.width)}
        if self.learned_positions:
            embedding["position_embd"] = PositionsNode(self.context_length, self.width)
        if self.embedding_norm:
            embedding["token_embd_norm"] = NormNode(self.width)
        return {
            **embedding,
            **blocks,
            "output_norm": NormNode(self.width),
            "output": LinearNode(self.vocabulary_size, self.width, may_be_tied=True),
        }

    def page_plan(self, blocks: range | None = None) -> PagePlan:
        return PagePlan(self.blocks, self.window_cache, blocks or range(len(self.blocks)))


def _for_long_context(block: Block) -> Block:
    rotary = block.attention.rotary
    if rotary is None or rotary.long_divisors is None:
        return block
    rotary = replace(rotary, divisors=rotary.long_divisors, long_divisors=None)
    return replace(block, attention=replace(block.attention, rotary=rotary))


@dataclass(frozen=True)
class Model:
    """A dataset's contents, checked and typed."""

    decoder: Decoder
    theta: Theta
    tokenizer: Tokenizer | None = None
    end_tokens: tuple[int, ...] = ()
    generation_config: dict[str, Any] = field(default_factory=dict)
    """The publisher's settings for generating, by their names in `transformers`."""
    name: str | None = None
    scheme: str | None = None
    """What `quantize` last applied, if anything."""
    source_config: dict[str, Any] = field(default_factory=dict)
    """The Hugging Face config that `decoder` was read from, if there was one."""

    @classmethod
    def of(cls, dataset: Dataset) -> "Model":
        properties = dataset.properties
        if TORCH_MODULE in properties:
            raise InputError(
                "this dataset holds a torch module's tensors, and not its code; "
                "open it with sharktank_like.load_module(model, source)"
            )
        if "config" not in properties:
            raise InputError(
                "this dataset's properties have no 'config', so it is not a whole model; "
                "keep the properties of the dataset that it was made from"
            )
        decoder = records.from_json(Decoder, properties["config"], "config")
        tokenizer = properties.get("tokenizer")
        return cls(
            decoder,
            checked(dataset.root_theta, decoder.nodes()),
            None if tokenizer is None else records.from_json(Tokenizer, tokenizer, "tokenizer"),
            records.from_json(tuple[int, ...], properties.get("end_tokens", ()), "end_tokens"),
            records.from_json(
                dict[str, Any], properties.get("generation_config", {}), "generation_config"
            ),
            name=str(properties[NAME]) if properties.get(NAME) else None,
            scheme=str(properties[SCHEME]) if properties.get(SCHEME) else None,
            source_config=records.from_json(
                dict[str, Any], properties.get("source_config", {}), "source_config"
            ),
        )

    def cache_dtype(self, asked: str | None, default: str) -> str:
        """The name of the cache's type. Quantizers in the dataset leave no choice."""
        codes = cache_code_type(
            self.theta("blk", index) for index in range(len(self.decoder.blocks))
        )
        if codes is None:
            return float_type_name("kv_cache_dtype", asked or default)
        if asked not in (None, dtype_name(codes)):
            raise InputError(
                f"this dataset's cache is {dtype_name(codes)}, so it cannot be {asked}"
            )
        return dtype_name(codes)

    def to_dataset(self) -> Dataset:
        properties = {
            "config": records.to_json(self.decoder),
            "tokenizer": self.tokenizer and records.to_json(self.tokenizer),
            "end_tokens": list(self.end_tokens),
        }
        more = {
            "generation_config": self.generation_config,
            "source_config": self.source_config,
            NAME: self.name,
            SCHEME: self.scheme,
        }
        return Dataset(properties | {k: v for k, v in more.items() if v}, self.theta)
