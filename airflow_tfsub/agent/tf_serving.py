"""Steer TensorFlow Serving through its model config file and its status route."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from .files import FileStore
from .plan import Target
from .process import Command
from .server import EVERY_INTERFACE, Place, Refused, Server, ask
from .store import unique

PROGRAM = "tensorflow_model_server"
CONFIG_FILE = "models.config"
REST_PORT, GRPC_PORT = 8501, 8500


def flags(models: str, port: int, grpc_port: int) -> list[str]:
    config = [f"--model_config_file={models}/{CONFIG_FILE}", "--model_config_file_poll_wait_seconds=1"]
    # By default it tries for five minutes to load a damaged model.
    return [*config, "--max_num_load_retries=0", f"--rest_api_port={port}", f"--port={grpc_port}"]


def write_config(models: str, versions: dict[str, set[int]], model: str = "") -> None:
    """`versions` holds, for each name to be served, which of `model`'s."""
    base = json.dumps(os.path.join(models, model), ensure_ascii=False)
    blocks = [
        f'  config {{ name: "{name}" base_path: {base} model_platform: "tensorflow"\n'
        f"    model_version_policy {{ specific {{ {' '.join(f'versions: {n}' for n in sorted(numbers))} }} }} }}\n"
        for name, numbers in versions.items()
        if numbers
    ]
    FileStore().write(os.path.join(models, CONFIG_FILE), f"model_config_list {{\n{''.join(blocks)}}}\n".encode())


class TensorFlowServing(Server):
    """A request that names no version goes to the highest one loaded. So a candidate is tried under another name."""

    name = "tensorflow_serving"

    def __init__(self, place: Place, models: str, program: str | None) -> None:
        """Without `program` it runs in a container beside the agent's, and may have outlived an earlier agent."""
        super().__init__(place)
        self._models, self._model = models, place.server.model
        self._served: set[int] = set()
        if program:
            self._write()
            self.process = self._start(program)
        else:
            config = Path(models, CONFIG_FILE).read_text(encoding="utf-8")
            own = re.search(rf'name: "{re.escape(self._model)}" .*\n(.*)', config)
            self._served = set(map(int, re.findall(r"\d+", own[1]))) if own else set()

    def take(self, target: Target, folder: str) -> None:
        place, version, before = self.place, target.version, self._served
        name = self._model if version in before else f"trial-{unique()}"
        try:
            self._write({name: before if version in before else {version}})
            self._await(name, version, time.monotonic())
            place.try_out(target, place.own_address, place.port, f"/v1/models/{name}/versions/{version}:predict")
            self._write()
            # Or it would hold three models at once.
            while name != self._model and self._status(name, version).get("state") in ("AVAILABLE", "UNLOADING"):
                place.pause()
            self._write({self._model: {*before, version}})
            # An error may be left from an earlier time, until the server has reread its config.
            self._await(self._model, version, time.monotonic() + 5)
            self._served = {version}
        finally:
            self._write()
        # A step back is done only when the higher version is gone.
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and any(self._is_available(old) for old in before if old > version):
            time.sleep(0.1)

    def answers(self) -> bool:
        return self.target is not None and self._is_available(self.target.version)

    def _start(self, program: str) -> Command:
        place = self.place
        with place.listen() as rest, place.listen(grpc=True) as grpc:
            keep = [rest.fileno(), grpc.fileno()]
            if place.server.host == EVERY_INTERFACE:
                argv, keep = [program, *flags(self._models, place.port, place.grpc_port)], []
                rest.close()
                grpc.close()
            else:
                relayed = f"{keep[0]}:{REST_PORT},{keep[1]}:{GRPC_PORT}"
                argv = [sys.executable, "-I", os.path.abspath(sys.argv[0]), "confine", relayed]
                argv += [program, *flags(self._models, REST_PORT, GRPC_PORT)]
            return Command(argv, place.where.cwd, place.where.env, place.log, keep)

    def _await(self, name: str, version: int, believe_errors_from: float) -> None:
        while (status := self._status(name, version)).get("state") != "AVAILABLE":
            error = status.get("status", {}).get("error_message")
            if error and status.get("state") == "END" and time.monotonic() >= believe_errors_from:
                raise Refused(f"Version {version} did not load: {error}")
            self.place.pause()

    def _write(self, more: dict[str, set[int]] | None = None) -> None:
        write_config(self._models, {self._model: self._served, **(more or {})}, self._model)

    def _is_available(self, version: int) -> bool:
        return self._status(self._model, version).get("state") == "AVAILABLE"

    def _status(self, name: str, version: int) -> dict[str, Any]:
        """Empty while the server does not answer, or does not know it."""
        answer = ask(self.place.own_address, self.place.port, f"/v1/models/{name}/versions/{version}")
        with contextlib.suppress(ValueError, LookupError):
            return dict(json.loads(answer.body)["model_version_status"][0])
        return {}
