"""An answer other than 200. The messages are TensorFlow Serving's, since clients match on them."""

from __future__ import annotations


class RequestError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
