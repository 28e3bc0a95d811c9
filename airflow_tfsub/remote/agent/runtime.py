"""Give a replica its code, its Python and its packages."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from typing import Callable, NamedTuple

from airflow_tfsub.remote.agent.node import Node
from airflow_tfsub.remote.fs.archives import unpack
from airflow_tfsub.remote.fs.local import FileStore
from airflow_tfsub.remote.fs.store import in_parallel
from airflow_tfsub.remote.protocol import code_parts
from airflow_tfsub.remote.protocol.errors import AgentError
from airflow_tfsub.remote.protocol.plan import Plan

_SITE_FOLDERS = (
    "import json, os, site, sys;"
    "known = site.getsitepackages() + [site.getusersitepackages()];"
    "print(json.dumps([p for p in sys.path if p in known and os.path.isdir(p)]))"
)


class Runtime(NamedTuple):
    """The interpreter, working folder and environment that a command starts with."""

    python: str
    cwd: str
    env: dict[str, str]


def prepare(plan: Plan, node: Node, work: str) -> Runtime:
    cache = node.cache or os.path.join(work, "cache")
    env = {name: value for name, value in os.environ.items() if not name.startswith("TFSUB_AGENT_")}
    python = sys.executable
    search = [os.path.dirname(python)]

    def extract(uri: str, folder: str, outside_links: bool = False) -> None:
        unpack(fetch(node, uri, work), folder, outside_links)

    if plan.environment:
        uri = plan.environment
        prefix = _cached(cache, uri, lambda folder: _install_environment(extract, uri, folder))
        python = os.path.join(prefix, "bin", "python")
        search = [os.path.dirname(python)]
        env.pop("PYTHONHOME", None)
        env["CONDA_PREFIX" if os.path.isdir(os.path.join(prefix, "conda-meta")) else "VIRTUAL_ENV"] = prefix
    if plan.packages:
        packages, base = plan.packages, python
        key = f"{packages} {base} {plan.packages_alone}"
        prefix = _cached(cache, key, lambda folder: _overlay(extract, packages, base, plan.packages_alone, folder))
        python = os.path.join(prefix, "bin", "python")
        search.insert(0, os.path.dirname(python))

    # Each replica gets its own copy of the code, because scripts write beside it.
    cwd = os.path.join(work, "code")
    shutil.rmtree(cwd, ignore_errors=True)
    os.makedirs(cwd)
    for bundle in filter(None, [plan.code, *plan.files]):
        in_parallel(lambda archive: extract(archive, cwd), _archives_of(node, bundle, work))
    for destination, uri in node.mounted.items():
        if uri.endswith(".zip"):
            extract(uri, destination)
        else:
            FileStore().upload(fetch(node, uri, work), destination)
    if node.start_folder and not plan.code and not plan.files:
        cwd = node.start_folder

    env["PATH"] = os.pathsep.join([_write_python_wrappers(python, work), *search, env.get("PATH", os.defpath)])
    env["PYTHONUNBUFFERED"] = "1"
    if node.own_home or not os.access(env.get("HOME", ""), os.W_OK):
        # Keras writes ~/.keras as it is imported.
        env["HOME"] = os.path.join(work, "home")
        os.makedirs(env["HOME"], exist_ok=True)
    return Runtime(python, cwd, env)


def fetch(node: Node, uri: str, work: str) -> str:
    path = node.localized.get(uri) or node.store(uri).local_path(uri)
    if path is None:
        path = os.path.join(work, uri.rpartition("/")[2])
        node.store(uri).download(uri, path)
    return path


def _archives_of(node: Node, bundle: str, work: str) -> list[str]:
    """Return the archives that a bundle lists, or else the bundle itself."""
    if not bundle.endswith(code_parts.LIST_SUFFIX):
        return [bundle]
    return code_parts.decode_list(bundle, FileStore().read(fetch(node, bundle, work)))


def _cached(cache: str, key: str, build: Callable[[str], None]) -> str:
    """Build a folder once per node. It is built in place, since environments hold their own absolute path."""
    os.makedirs(cache, exist_ok=True)
    folder = os.path.join(cache, hashlib.sha256(key.encode()).hexdigest()[:20])
    ready = os.path.join(folder, ".ready")
    with open(folder + ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(ready):
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            open(ready, "w").close()
    return folder


def _install_environment(extract: Callable[[str, str, bool], None], uri: str, folder: str) -> None:
    extract(uri, folder, True)
    python = os.path.join(folder, "bin", "python")
    if not os.path.exists(python):
        raise AgentError(
            f"environment: its bin/python links to {os.path.realpath(python)}, which this machine lacks. "
            "Install that Python here, or pack a conda environment, which brings its own."
        )
    fix_paths = os.path.join(folder, "bin", "conda-unpack")
    if os.path.exists(fix_paths):
        _run(python, fix_paths)


def _overlay(extract: Callable[[str, str], None], uri: str, base: str, alone: bool, folder: str) -> None:
    _run(base, "-m", "venv", "--without-pip", folder)
    purelib = _run(
        os.path.join(folder, "bin", "python"), "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"
    )
    extract(uri, purelib)
    scripts = os.path.join(purelib, "bin")
    for name in os.listdir(scripts) if os.path.isdir(scripts) else []:
        os.replace(os.path.join(scripts, name), os.path.join(folder, "bin", name))
    if not alone:
        # --system-site-packages would skip a base that is itself a virtualenv.
        with open(os.path.join(purelib, "zz_tfsub_base.pth"), "w") as file:
            for path in json.loads(_run(base, "-c", _SITE_FOLDERS)):
                file.write(f"import site; site.addsitedir({path!a})\n")


def _write_python_wrappers(python: str, work: str) -> str:
    """Return a folder in which `python` and `python3` run the job's interpreter. A link would lose its virtualenv."""
    folder = os.path.join(work, "bin")
    os.makedirs(folder, exist_ok=True)
    for name in ("python", "python3"):
        with open(os.path.join(folder, name), "w", encoding="utf-8") as file:
            file.write(f'#!/bin/sh\nexec {shlex.quote(python)} "$@"\n')
        os.chmod(os.path.join(folder, name), 0o755)
    return folder


def _run(*argv: str) -> str:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise AgentError(f"{argv[0]} failed while setting up the job's Python: {done.stderr.strip()[-1000:]}")
    return done.stdout.strip()
