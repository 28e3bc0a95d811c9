"""What jobs and services both say about the software they run on."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from airflow_tfsub.agent.store import scheme_of
from airflow_tfsub.spec import values
from airflow_tfsub.spec.base import Spec


def _requirements(value: object) -> list[str]:
    if isinstance(value, list | tuple):
        return [values.text(line) for line in value]
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"needs a list or the path of a requirements file, not {values.shown(value)}.")
    line = values.text(value)
    return [f"-r {line}" if line.lower().endswith((".txt", ".in", ".lock")) and not line.startswith("-") else line]


def _texts(value: object) -> list[str]:
    """A list, or one text with commas, as Airflow's forms deliver it."""
    items = value if isinstance(value, list | tuple) else filter(str.strip, values.text(value).split(","))
    return [values.text(item) for item in items]


def _settings(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError(f"needs a dict, not {values.shown(value)}.")
    return {values.text(k): str(v).lower() if isinstance(v, bool) else values.word(v).strip() for k, v in value.items()}


def _full_paths(paths: list[str]) -> list[str]:
    if relative := [path for path in paths if not path.startswith("/")]:
        raise ValueError(f'"{relative[0]}" is not a full path.')
    return [os.path.normpath(path) for path in paths]


Texts = Annotated[list[str], BeforeValidator(_texts)]
Folders = Annotated[Texts, AfterValidator(_full_paths)]
Text = Annotated[str, BeforeValidator(values.text)]
Name = Annotated[str, BeforeValidator(values.name)]
Version = Annotated[int, BeforeValidator(values.whole(1, 2**31))]
Properties = Annotated[dict[str, str], BeforeValidator(_settings)]
Flag = Annotated[bool, BeforeValidator(values.flag)]
Seconds = Annotated[float, BeforeValidator(values.seconds)]
Variables = Annotated[dict[str, str], BeforeValidator(values.variables)]


class Software(Spec):
    # Left out of stored records, since a line may hold an index's password. The bundle built from them is stored.
    requirements: Annotated[list[str], BeforeValidator(_requirements), Field(exclude=True)] = []
    environment: Text | None = None
    python: Text | None = None
    image: Text | None = None
    env: Variables = {}


class Declared(Spec):
    """The replicas' Python, for a cluster that should not be asked."""

    python_version: Text
    platform: Text = "x86_64-manylinux_2_28"
    packages: Properties = {}


def absolute(uri: str, folder: str) -> str:
    """A relative path starts at `folder`. URIs stay as they are, but file:// becomes a plain path."""
    # Hadoop also writes hdfs:/path.
    uri = re.sub(r"^hdfs:/(?!/)", "hdfs:///", uri)
    if scheme_of(uri) != "file":
        return uri
    path = uri[len("file://") :] if uri.lower().startswith("file://") else uri
    return os.path.normpath(os.path.join(os.path.abspath(folder), os.path.expanduser(path)))
