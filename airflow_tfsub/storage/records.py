"""Records that several processes may change at once."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from airflow_tfsub import errors
from airflow_tfsub.agent import plan
from airflow_tfsub.agent.store import Store, join
from airflow_tfsub.errors import FormatError


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)
    FORMAT_VERSION: ClassVar[int] = 1

    format_version: int = 1

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    @classmethod
    def from_bytes(cls, data: bytes, uri: str) -> Self:
        try:
            fields = json.loads(data)
            refuse_newer(int(fields["format_version"]), cls.FORMAT_VERSION, uri)
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            problem = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise FormatError(f"{uri} is damaged ({problem}). Restore it, or move it away.") from None


@dataclass(frozen=True)
class Failure:
    kind: str  # a class in `errors`
    message: str

    @classmethod
    def of(cls, kind: type[errors.TfsubError], message: str) -> Failure:
        return cls(kind.__name__, message)

    def error(self) -> errors.TfsubError:
        kind: type[errors.TfsubError] = getattr(errors, self.kind, errors.JobFailed)
        return kind(self.message)


def read_report(folder: plan.Folder, replica: str) -> plan.Report | None:
    data = folder.store.read_json(folder.report(replica))
    if data is None:
        return None
    refuse_newer(data["format_version"], plan.FORMAT_VERSION, folder.report(replica))
    return plan.from_fields(plan.Report, data)


def refuse_newer(version: int, known: int, uri: str) -> None:
    if version > known:
        raise FormatError(f"{uri} has format version {version}, and this airflow-tfsub reads {known}. Upgrade it.")


class Revised(Stored):
    revision: int = 0


R = TypeVar("R", bound=Revised)


class Revisions(Generic[R]):
    """A record kept as numbered files, each created only if it is not there yet.

    That gives compare-and-swap on any store, with no lock that a dead process could keep.
    """

    def __init__(self, store: Store, uri: str, kind: type[R]) -> None:
        self._store, self._uri, self._kind = store, uri, kind
        self.last_seen: R | None = None

    def load(self) -> R | None:
        if self.last_seen and not self._store.stat(self._file(self.last_seen.revision + 1)):
            return self.last_seen
        names = [entry.name for entry in self._store.entries(self._uri) if entry.name.endswith(".json")]
        if names:
            uri = join(self._uri, names[-1])
            self.last_seen = self._kind.from_bytes(self._store.read(uri), uri)
        return self.last_seen

    def history(self) -> list[R]:
        """Every revision, the oldest first."""
        uris = [join(self._uri, entry.name) for entry in self._store.entries(self._uri) if entry.name.endswith(".json")]
        return [self._kind.from_bytes(self._store.read(uri), uri) for uri in uris]

    def save(self, changed: R) -> R | None:
        """Store the next revision. None means that somebody else was first, and nothing was stored."""
        record = changed.but(revision=changed.revision + 1)
        # Private, because a spec's `env` may hold what its author would not show.
        if not self._store.create(self._file(record.revision), record.to_bytes(), private=True):
            return None
        self.last_seen = record
        return record

    def update(self, change: Callable[[R], R]) -> R:
        """Apply `change` to the newest revision, again if it has to be."""
        while True:
            record = self.load()
            if record is None:
                raise FormatError(f"The record in {self._uri} is gone.")
            changed = change(record)
            saved = record if changed == record else self.save(changed)
            if saved:
                return saved

    def _file(self, revision: int) -> str:
        return join(self._uri, f"{revision:09d}.json")
