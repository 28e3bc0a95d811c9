"""Resolve requirements for the replicas' Python, once, and pack what their base environment lacks."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from uv import find_uv_bin

from airflow_tfsub.backends.contract import BaseEnvironment
from airflow_tfsub.bundle.code import files_under
from airflow_tfsub.bundle.requirements import Requirements, without_passwords
from airflow_tfsub.bundle.shelf import Shelf
from airflow_tfsub.errors import RequirementsError, Unavailable

log = logging.getLogger(__name__)

# All of these are `import tensorflow`.
TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tensorflow-aarch64", "tensorflow-rocm", "tf-nightly")
RESOLVE_SECONDS = 1800
_NETWORK_FAULT = re.compile(r"Failed to (fetch|download)|error sending request|Request failed after", re.IGNORECASE)


def tensorflow_in(base: BaseEnvironment) -> tuple[str, str] | None:
    return next(((name, base.packages[name]) for name in TENSORFLOWS if name in base.packages), None)


def pack_packages(
    shelf: Shelf, wanted: Requirements, base: BaseEnvironment, needs_tensorflow: bool = True
) -> tuple[str | None, bool]:
    """The bundle, unless the base has it all, and whether the bundle stands alone instead of lying over the base."""
    subject = [wanted.identity, dataclasses.asdict(base), needs_tensorflow]
    key = hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).hexdigest()
    note = shelf.uri(f"requirements/{key}.json")
    known = shelf.store.read_json(note)
    if known is None or (known["bundle"] and shelf.lacks(shelf.uri(known["bundle"]))):
        log.info("Resolving requirements for Python %s on %s", base.python_version, base.platform)
        with tempfile.TemporaryDirectory() as scratch:
            target = Path(scratch, "packages")
            alone = _install(wanted, base, target, needs_tensorflow)
            files = files_under(str(target))
            added = sorted(path.name.removesuffix(".dist-info") for path in target.glob("*.dist-info"))
            log.info("Packages to ship: %s", ", ".join(added) or "none, the base environment has them all")
            bundle = shelf.pack(files).rpartition("/")[2] if files else None
        known = {"format_version": 1, "bundle": bundle, "alone": alone}
        shelf.store.write_json(note, known)
    return known["bundle"] and shelf.uri(known["bundle"]), known["alone"]


def _install(wanted: Requirements, base: BaseEnvironment, target: Path, needs_tensorflow: bool) -> bool:
    """Fill `target`, and tell whether it had to become an environment of its own."""
    present = dict(base.packages)
    tensorflow = tensorflow_in(base)
    if tensorflow:
        # tf-keras asks for `tensorflow`, which must not be laid over tensorflow-cpu.
        present.update({name: tensorflow[1] for name in TENSORFLOWS[:2] if name not in present})
    pins = [f"{name}=={present[name]}" for name in (*TENSORFLOWS, "numpy") if name in present]
    # Without an index first: what local wheels and the base can satisfy needs no network.
    conflict = _uv(wanted.lines, base, target, present, pins, ["--no-index"]) and _uv(
        wanted.lines, base, target, present, pins, []
    )
    if not conflict:
        return False
    if not pins or not any(re.search(rf"\b{pin.partition('=')[0]}\b", conflict) for pin in pins):
        raise _failure(conflict)
    lines = list(wanted.lines)
    if tensorflow and wanted.names.isdisjoint(TENSORFLOWS):
        lines.append(f"{tensorflow[0]}=={tensorflow[1].partition('+')[0]}")
    log.info("They cannot live with the base's TensorFlow or numpy, so they get an environment of their own.")
    problem = _uv(lines, base, target, {}, [], [])
    if problem and not needs_tensorflow and lines != wanted.lines and not _NETWORK_FAULT.search(problem):
        log.info("Nor can TensorFlow be installed beside them, so that has none.")
        problem = _uv(wanted.lines, base, target, {}, [], [])
    if problem:
        raise _failure(problem)
    return True


def _uv(
    lines: list[str], base: BaseEnvironment, target: Path, present: Mapping[str, str], pins: list[str], more: list[str]
) -> str | None:
    """Install into `target`, and return uv's complaint if it has one."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    # uv looks only at what the target holds. Empty records of the base's packages make it reuse those.
    records = [_pretend_installed(target, name, version) for name, version in present.items()]
    wanted, constraints = target.with_name("requirements.txt"), target.with_name("constraints.txt")
    wanted.write_text("\n".join(lines), encoding="utf-8")
    constraints.write_text("\n".join(pins), encoding="utf-8")
    argv = [find_uv_bin(), "pip", "install", "--quiet", "--color=never", "--link-mode=copy", f"--target={target}"]
    argv += [f"--python={sys.executable}", f"--python-version={base.python_version}"]
    argv += [f"--python-platform={base.platform}", "-r", wanted.name, "-c", constraints.name, *more]
    # uv does not read pip's settings, and these two are how most sites name their mirror.
    mirrors = {"UV_INDEX_URL": "PIP_INDEX_URL", "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL"}
    env = {**{ours: os.environ[pips] for ours, pips in mirrors.items() if os.environ.get(pips)}, **os.environ}
    try:
        done = subprocess.run(argv, cwd=target.parent, env=env, capture_output=True, text=True, timeout=RESOLVE_SECONDS)
    except subprocess.TimeoutExpired:
        raise Unavailable(f"requirements: they were not resolved within {RESOLVE_SECONDS} s.") from None
    if done.returncode:
        return without_passwords(done.stderr.strip()) or f"uv exited with code {done.returncode}"
    for record in records:
        if record.exists() and not (record / "RECORD").stat().st_size:
            shutil.rmtree(record)
    (target / ".lock").unlink(missing_ok=True)
    _make_portable(target)
    return None


def _pretend_installed(target: Path, name: str, version: str) -> Path:
    record = target / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n", encoding="utf-8")
    (record / "RECORD").touch()
    return record


def _make_portable(target: Path) -> None:
    """Scripts name the Python that installed them, which a replica may not have."""
    for script in target.glob("bin/*"):
        content = script.read_bytes() if script.is_file() else b""
        # The second form is for an interpreter whose path is too long for a #! line.
        start = re.match(rb"#![^\n]*python[^\n]*\n|#!/bin/sh\n'''exec'[^\n]*\n' '''\n", content)
        if start:
            script.write_bytes(b"#!/usr/bin/env python\n" + content[start.end() :])


def _failure(complaint: str) -> Exception:
    if _NETWORK_FAULT.search(complaint):
        return Unavailable(f"requirements: the package index did not answer.\n{complaint}")
    return RequirementsError(f"requirements: they cannot be installed. Check their names and versions.\n{complaint}")
