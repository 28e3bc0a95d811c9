"""Records that several processes may change at once."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_json

from airflow_tfsub import errors
from airflow_tfsub.errors import FormatError
from airflow_tfsub.remote.fs.store import Store, join
from airflow_tfsub.remote.protocol.layout import LaunchDir
from airflow_tfsub.remote.protocol.records import FORMAT_VERSION, from_fields
from airflow_tfsub.remote.protocol.report import Report
from airflow_tfsub.spec.base import STORED, Spec
from airflow_tfsub.storage.clock import TOLERANCE_SECONDS

_REPORT_TIMES = ("heartbeat", "began", "started_at", "ended_at")


class VersionedDocument(BaseModel):
    """A JSON file that other releases read and rewrite too. Unknown keys, at any depth, are read past and kept."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="allow")
    FORMAT_VERSION: ClassVar[int] = 1

    format_version: int = 1

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def to_bytes(self) -> bytes:
        return to_json(_as_stored(self, self.model_dump(mode="json")), indent=1)

    @classmethod
    def from_bytes(cls, data: bytes, uri: str) -> Self:
        try:
            fields = json.loads(data)
            refuse_newer(int(fields["format_version"]), cls.FORMAT_VERSION, uri)
            return cls.model_validate(fields, context=STORED)
        except (ValueError, KeyError, TypeError) as error:
            problem = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise _damaged(uri, problem) from None


def _as_stored(value: Any, dumped: Any) -> Any:
    """Return pydantic's dump of a value, less the arguments that were not used and with its unknown keys.

    An earlier release refuses a spec with an argument that it does not know, even one that has its default.
    """
    if isinstance(dumped, list):
        return [_as_stored(item, each) for item, each in zip(value, dumped, strict=True)]
    if not isinstance(dumped, dict):
        return dumped
    if isinstance(value, Spec):
        dumped = {key: each for key, each in dumped.items() if key in value.model_fields_set}
    elif dataclasses.is_dataclass(value):
        # pydantic sets unknown keys as attributes of a dataclass, and leaves them out of its dump.
        dumped = {**vars(value), **dumped}
    parts = vars(value) if dataclasses.is_dataclass(value) else dict(value)
    return {key: _as_stored(parts[key], each) for key, each in dumped.items()}


def _damaged(uri: str, problem: object) -> FormatError:
    return FormatError(f"{uri} is damaged ({problem}). Restore it, or move it away.")


@dataclass(frozen=True)
class Failure:
    """An error in the form in which a record stores it."""

    kind: str  # a class in `errors`
    message: str

    @classmethod
    def of(cls, kind: type[errors.TfsubError], message: str) -> Failure:
        return cls(kind.__name__, message)

    def error(self) -> errors.TfsubError:
        kind: type[errors.TfsubError] = getattr(errors, self.kind, errors.JobFailed)
        return kind(self.message)


def read_report(folder: LaunchDir, replica: str, modified: float = 0) -> Report | None:
    """Return a replica's report, with its times by the store's clock, since its node's may be wrong.

    `modified` is the file's time, if it is known from a listing.
    """
    data = read_versioned(folder.store, folder.report(replica))
    if data is None:
        return None
    report = from_fields(Report, data)
    if abs(modified - report.heartbeat) > TOLERANCE_SECONDS and (file := folder.store.stat(folder.report(replica))):
        # The agent sets the heartbeat as it writes the file.
        shift = file.modified - report.heartbeat
        for name in _REPORT_TIMES if report.heartbeat and abs(shift) > TOLERANCE_SECONDS else ():
            setattr(report, name, getattr(report, name) and getattr(report, name) + shift)
    return report


def read_versioned(store: Store, uri: str) -> dict[str, Any] | None:
    """Return a JSON file that has a `format_version`, or None if it is missing."""
    try:
        data: dict[str, Any] | None = store.read_json(uri)
        if data is not None:
            refuse_newer(data["format_version"], FORMAT_VERSION, uri)
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(uri, error) from None
    return data


def refuse_newer(version: int, known: int, uri: str) -> None:
    if version > known:
        raise FormatError(f"{uri} has format version {version}, and this airflow-tfsub reads {known}. Upgrade it.")


class Record(VersionedDocument):
    """A record that is kept as numbered revisions."""

    revision: int = 0


R = TypeVar("R", bound=Record)


class Revisions(Generic[R]):
    """A record kept as numbered files, each created only if it is not there yet.

    That gives compare-and-swap on any store, with no lock that a dead process could keep.
    """

    def __init__(self, store: Store, uri: str, kind: type[R]) -> None:
        self._store, self._uri, self._kind = store, uri, kind
        self.last_seen: R | None = None

    def load(self) -> R | None:
        if self.last_seen and not self._store.is_file(self._file(self.last_seen.revision + 1)):
            return self.last_seen
        names = [entry.name for entry in self._store.entries(self._uri) if entry.name.endswith(".json")]
        if names:
            uri = join(self._uri, names[-1])
            self.last_seen = self._kind.from_bytes(self._store.read(uri), uri)
        return self.last_seen

    def history(self) -> list[R]:
        """Return every revision, oldest first."""
        uris = [join(self._uri, entry.name) for entry in self._store.entries(self._uri) if entry.name.endswith(".json")]
        return [self._kind.from_bytes(self._store.read(uri), uri) for uri in uris]

    def save(self, changed: R) -> R | None:
        """Store the next revision and return it, or return None if somebody else stored it first."""
        record = changed.replace(revision=changed.revision + 1)
        if not self._store.create(self._file(record.revision), record.to_bytes(), private=True):
            return None
        self.last_seen = record
        return record

    def update(self, change: Callable[[R], R]) -> R:
        """Apply `change` to the newest revision and store the result, retrying on a conflict."""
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
