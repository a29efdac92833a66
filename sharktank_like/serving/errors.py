"""Errors in OpenAI's shape."""

from typing import Any

from pydantic import ValidationError

from sharktank_like.support.errors import InputError


class SchemaError(InputError):
    """The request is at fault, even if that shows only while its answer is written."""


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValidationError):
            return _from_validation(error)
        if isinstance(error, InputError):
            return cls(400, str(error))
        return cls(500, f"the server failed with a {type(error).__name__}")

    def to_json(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        record = {"message": str(self), "type": kinds.get(self.status, usual)}
        return {"error": record | {"param": self.param, "code": self.code}}


def _from_validation(error: ValidationError) -> ApiError:
    """Of a union's complaints, the deepest is about the form that was meant."""
    problems = error.errors(include_input=False)
    own = [each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(own, key=lambda each: len(each["loc"]))
    path = [str(part)[:80] for part in problem["loc"] if not _names_a_type(part)]
    param = ".".join(path) or None
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported here", param, "unsupported_parameter")
    return ApiError(400, f"{param or 'the body'}: {problem['msg']}", param)


def _names_a_type(part: object) -> bool:
    return isinstance(part, str) and (part in ("str", "int") or "[" in part or part[:1].isupper())
