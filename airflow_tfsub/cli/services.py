"""`tfsub endpoints`, `predict`, `rotate-token`, `rollback`, `start` and `stop`."""

import contextlib
import functools
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from typing import TypeVar

from airflow_tfsub.cli.connections import connect, needs_airflow
from airflow_tfsub.cli.progress import progress
from airflow_tfsub.errors import ServiceFailed, SpecError
from airflow_tfsub.jobs.record import record_of
from airflow_tfsub.jobs.retry import RetryWindow, with_retries
from airflow_tfsub.jobs.tensorboard import TensorBoardLaunch
from airflow_tfsub.remote.fs.retry import wait_until
from airflow_tfsub.remote.fs.store import random_id
from airflow_tfsub.remote.protocol.tokens import digest_of
from airflow_tfsub.serving import auth, restart
from airflow_tfsub.serving.client import ServiceClient
from airflow_tfsub.serving.controller import ServiceController, start_hint
from airflow_tfsub.serving.record import Rollout
from airflow_tfsub.serving.rollouts import roll_back
from airflow_tfsub.serving.targets import MAX_SAMPLE_BYTES
from airflow_tfsub.spec import values
from airflow_tfsub.spec.sensors import ServiceChoice
from airflow_tfsub.storage.tokens import GRACE_SECONDS

RETRY_SECONDS = 5.0
T = TypeVar("T")


def endpoints(arguments: Namespace) -> None:
    service = _service(arguments)
    job = None if service.revisions.load() else record_of(service.cluster.workspace, service.name).load()
    if job:
        _print_tensorboard(TensorBoardLaunch.of(service.cluster, job), arguments)
    elif arguments.token:
        print(_token(service))
    else:
        status = service.status()
        if arguments.json:
            print(json.dumps(status, indent=2))
        elif status["endpoints"]:
            print(*status["endpoints"], sep="\n")
        if not status["endpoints"]:
            hint = start_hint(service.name, status["status"])
            raise ServiceFailed(f"Service {service.name} is {status['status']}. {hint}".strip())


def predict(arguments: Namespace) -> None:
    request = _read_request(arguments.request)
    print(json.dumps(ServiceClient(_service(arguments)).predict(request)))


def rotate_token(arguments: Namespace) -> None:
    try:
        grace = values.non_negative_seconds(GRACE_SECONDS if arguments.grace is None else arguments.grace)
    except ValueError:
        raise SpecError(f"--grace: needs a number of seconds, not {values.shown(arguments.grace)}.") from None
    service = _service(arguments)
    conn_id = None if arguments.generate else auth.tokens_of(service).conn_id
    with progress("Waiting for every replica to read the new token"):
        auth.rotate_token(service, _connection_token(conn_id) if conn_id else None, grace)
    new = (
        f'the password of connection "{conn_id}"' if conn_id else "a new token, which `tfsub endpoints --token` prints"
    )
    old = f"expire in {grace:,.0f} s" if grace else "are refused"
    print(f"Service {service.name} accepts {new}. Earlier tokens {old}.")


def rollback(arguments: Namespace) -> None:
    version = ServiceChoice.parse({"name": arguments.name, "version": arguments.version}).version
    service = _service(arguments)
    rollout = _with_retries(functools.partial(roll_back, service, version, random_id()))
    print(f"Taking service {service.name} to version {rollout.version}.", file=sys.stderr)
    try:
        _wait_for(service, rollout)
    except KeyboardInterrupt:
        service.abandon(rollout.id, "`tfsub rollback` was interrupted.")
        raise
    print(f"Service {service.name} serves version {rollout.version}.")
    _update_mlflow(service, arguments.conn)


def start(arguments: Namespace) -> None:
    if unset := [name for name in arguments.env if name not in os.environ]:
        raise SpecError(
            f"--env: this shell has no variable {unset[0].partition('=')[0]}. Export it, and give its name."
        )
    service = _service(arguments)
    env = {name: os.environ[name] for name in arguments.env}
    _wait_for(service, _with_retries(lambda: restart.start(service, env)))
    print(f"Service {service.name} answers at {', '.join(service.status()['endpoints'])}")
    _update_mlflow(service, arguments.conn)


def stop(arguments: Namespace) -> None:
    service = _service(arguments)
    with progress(f"Stopping {service.name}"):
        _with_retries(service.stop)
    print(f"Service {arguments.name} is stopped.")
    _update_mlflow(service, arguments.conn)


def _service(arguments: Namespace) -> ServiceController:
    name = ServiceChoice.parse({"name": arguments.name}).name
    return ServiceController(connect(arguments.conn), name)


def _with_retries(action: Callable[[], T]) -> T:
    return with_retries(action, functools.partial(print, file=sys.stderr), lambda: time.sleep(RETRY_SECONDS))


def _wait_for(service: ServiceController, rollout: Rollout) -> None:
    poll, retry_window = functools.partial(service.poll, rollout.id, rollout.version), RetryWindow()
    with progress("Waiting for every replica to serve"):
        wait_until(lambda: retry_window.call(poll, print), interval=service.cluster.poll_interval)


def _print_tensorboard(tensorboard: TensorBoardLaunch | None, arguments: Namespace) -> None:
    if not (tensorboard and (url := tensorboard.url())):
        raise ServiceFailed(f"Job {arguments.name} has no TensorBoard running.")
    tokens = tensorboard.token_file.load()
    if arguments.token and not tokens:
        raise SpecError(f"The TensorBoard of job {arguments.name} needs no token.")
    address = json.dumps({"name": arguments.name, "endpoints": [url]}, indent=2) if arguments.json else url
    print(tokens.token if tokens and arguments.token else address)


def _token(service: ServiceController) -> str:
    tokens = auth.tokens_of(service)
    token = _connection_token(tokens.conn_id) if tokens.conn_id else tokens.token
    if tokens.accepted.get(digest_of(token), 0) is not None:
        hint = f"`tfsub rotate-token {service.name}` has the service accept it."
        raise SpecError(f'The password of connection "{tokens.conn_id}" has changed. {hint}')
    return token


def _connection_token(conn_id: str) -> str:
    # Airflow logs to the stdout that it finds at import.
    with contextlib.redirect_stdout(sys.stderr):
        from airflow_tfsub.integrations.connections import find_outside_task, token_in

        return token_in(conn_id, find_outside_task)


def _read_request(source: str) -> object:
    """Parse a request that is given as JSON, as a file's path, or as - for standard input."""
    text: str | bytes = source
    if not source.lstrip().startswith(("{", "[")):
        if source != "-" and not os.path.exists(source):
            raise SpecError(f"REQUEST: {values.shown(source)} is neither JSON nor a file.")
        with open(sys.stdin.fileno() if source == "-" else source, "rb") as file:
            text = file.read(MAX_SAMPLE_BYTES + 1)
    if len(text) > MAX_SAMPLE_BYTES:
        raise SpecError(f"REQUEST: it has over {MAX_SAMPLE_BYTES >> 20} MB. BatchPredictOperator scores data in bulk.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SpecError(f'REQUEST: it is not JSON ({error}). Write, for example, {{"instances": [[1, 2]]}}.') from None


def _update_mlflow(service: ServiceController, conn_id: str) -> None:
    """Move MLflow's alias `served`. Only Airflow can know a connection to MLflow."""
    if not needs_airflow(conn_id):
        return
    # Airflow logs to the stdout that it finds at import.
    with contextlib.redirect_stdout(sys.stderr):
        from airflow_tfsub.integrations.connections import find_outside_task
        from airflow_tfsub.integrations.mlflow.tracker import MlflowTracker

        MlflowTracker(service.cluster, None, print, find_outside_task).log_service(service.name)
