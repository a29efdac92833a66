"""What a request's body may hold. A field that is not listed is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_CHOICES, MOST_TOOLS, MOST_LOGPROBS, MOST_BIASES = 128, 128, 20, 1024

Count = Annotated[int, Field(ge=0)]
LogprobCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
FunctionName = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
Biases = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]
Schema = dict[str, Any]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for what they leave out."""
        if isinstance(given, dict):
            return {key: value for key, value in given.items() if value is not None}
        return given


class Echoed(Record):
    """Part of an earlier answer, to which clients add fields of their own."""

    model_config = ConfigDict(extra="ignore")


class JsonSchema(Record):
    name: str = ""
    description: str = ""
    definition: Schema = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(Record):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Record):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(Record):
    model: str | None = None
    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: str | list[str] = []
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Biases = Field({}, max_length=MOST_BIASES)
    response_format: ResponseFormat = ResponseFormat(type="text")
    # Other open servers have these three too.
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False
    # These change no answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None

    @property
    def sequence_count(self) -> int:
        return self.n


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
    echo: bool = False
    logprobs: LogprobCount | None = None
    best_of: int | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        is_several = isinstance(given, list) and given and not isinstance(given[0], int)
        return given if is_several else [given]

    @property
    def sequence_count(self) -> int:
        return self.n * len(self.prompts)


class TextPart(Record):
    type: Literal["text"]
    text: str


class CalledFunction(Echoed):
    name: str
    arguments: str


class ToolCall(Echoed):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Record):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    annotations: Any = None
    parsed: Any = None


class Function(Record):
    name: FunctionName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Record):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount | None = None
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = []
    prediction: Any = None
