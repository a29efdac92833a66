"""The flags of `serve`. The command reads this without importing the server."""

from dataclasses import dataclass, field

from sharktank_like.support.errors import InputError

KEY_VARIABLE = "SHARKTANK_LIKE_API_KEY"


@dataclass(frozen=True)
class ServeOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    model_name: str | None = None
    model_defaults: bool = False
    pages: int | None = None
    max_running: int | None = None
    max_queue: int = 256
    max_body_bytes: int = 2**21
    speculate: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise InputError(f"--port is from 0 to 65535, not {self.port}")
        if not self.host:
            raise InputError("--host is empty; to listen everywhere, give 0.0.0.0")
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
            raise InputError("an API key is one or more ASCII characters, without spaces")
