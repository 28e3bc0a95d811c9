"""Canaries and metrics of the built-in server, under steady REST and gRPC requests."""

import contextlib
import json
import subprocess
from urllib.parse import quote, urlsplit

import pytest

from airflow_tfsub.errors import CanaryFailed, ServiceFailed, SpecError
from airflow_tfsub.release.catalogue import Catalogue
from airflow_tfsub.remote.protocol.tokens import UNAUTHORIZED
from airflow_tfsub.serving.controller import ServiceController
from airflow_tfsub.serving.status import read_service_status
from tests.harness.grpc_client import status_code
from tests.harness.serving import LARGE_ROW, PREDICT, ROW, Load, begin, factor, finish, publish, serve
from tests.harness.support import TOKEN, bearer, eventually, http, lacking, processes, reserved_port
from tests.harness.tools import PROMETHEUS

CLOSED = {"auth": "token"}
# A busy machine says little about latency.
CANARY = {"percent": 50, "duration": 4, "min_requests": 5, "max_latency_ratio": 1000}


@pytest.fixture
def first(cluster, made):
    return serve(cluster, publish(cluster, made / "double"), **CLOSED)


@pytest.fixture
def load(first):
    with Load(first["endpoints"], grpc=first["grpc_endpoints"], row=LARGE_ROW) as load:
        yield load


@pytest.fixture
def prometheus(first, tmp_path):
    """A function that returns a query's values from a real Prometheus, which scrapes the service."""
    if not PROMETHEUS.exists():
        lacking("`make test` installs Prometheus with micromamba")
    job = {"job_name": "m", "scrape_interval": "1s", "metrics_path": "/monitoring/prometheus/metrics"}
    job |= {"authorization": {"credentials": TOKEN}}
    job |= {"static_configs": [{"targets": [urlsplit(first["endpoints"][0]).netloc]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{reserved_port()}"

    def query(expression):
        with contextlib.suppress(OSError, ValueError):
            results = http(f"http://{address}/api/v1/query?query={quote(expression)}")[1]["data"]["result"]
            return [float(each["value"][1]) for each in results]

    with subprocess.Popen([PROMETHEUS, f"--web.listen-address={address}"], cwd=tmp_path) as server:
        yield query
        server.kill()


def try_version(cluster, folder, **more):
    return begin(cluster, publish(cluster, folder, check_signature=False), **CLOSED, canary={**CANARY, **more})


def model_processes(cluster):
    return [each for each in processes(cluster.workspace.uri) if "model" in each.cmdline()]


def test_no_client_sees_a_failing_canary_and_a_good_one_is_promoted(cluster, made, first, prometheus, load):
    [url], [grpc] = first["endpoints"], first["grpc_endpoints"]
    assert (factor(url, "wrong"), status_code(grpc, "wrong")) == ({"error": UNAUTHORIZED}, "UNAUTHENTICATED")
    assert (http(f"{url}/health"), http(f"{url}/monitoring/prometheus/metrics")[0]) == ((200, {"status": "ok"}), 401)
    assert (http(f"{url}/health", {})[0], http(f"{url}/health", {}, method="GET")[0]) == (401, 401)
    assert http(f"{url}/tfsub/canary", {}, bearer(), "PUT")[0] == 400

    figures = r"candidate: (\d+) requests, \1 errors\n  served: [\d,]+ requests, 0 errors, p50"
    with pytest.raises(CanaryFailed, match=rf"(?s)Version 1 stays in service.*withdrawn.*x is too large.*{figures}"):
        finish(cluster, try_version(cluster, made / "picky"))
    load.assert_saw(200)
    eventually(lambda: len(model_processes(cluster)) == 1)
    for expression in [
        'tfsub_requests_total{model="m",version="1",protocol="grpc",code="200"}',
        'tfsub_requests_total{version="1",protocol="rest",code="401"}',
        'tfsub_request_errors_total{version="2"}',
        'histogram_quantile(0.5, tfsub_request_duration_seconds_bucket{version="1"})',
        'tfsub_batch_rows_count{version="1"}',
    ]:
        eventually(lambda expression=expression: prometheus(f"{expression} > 0"), 60, 0.3)

    with pytest.raises(SpecError, match=r"need new ones. Serve once without `canary`"):
        begin(cluster, "m", **CLOSED, canary=True, replicas=2)
    result = finish(cluster, try_version(cluster, made / "triple"))
    candidate = result.pop("canary")["candidate"]
    assert (result, candidate["requests"] >= 5, candidate["errors"]) == ({**first, "version": 3}, True, 0)
    load.assert_saw(200, 300)


@pytest.mark.slow
def test_a_canary_that_is_slow_or_gives_nan_or_dies_or_hangs_is_withdrawn(cluster, made, first, load):
    with pytest.raises(ServiceFailed, match=r"Its first error was 500: It predicted NaN"):
        finish(cluster, try_version(cluster, made / "unstable"))
    [served] = model_processes(cluster)
    for harm, message in {"kill": "Its process exited with code -9", "suspend": "did not answer: timed out"}.items():
        rollout = try_version(cluster, made / "double", duration=8)
        status = f"{first['endpoints'][0]}/v1/models/m/versions/{rollout.version}"
        ServiceController(cluster, "m").reconcile()
        eventually(lambda status=status: http(status, headers=bearer())[0] == 200)
        [candidate] = set(model_processes(cluster)) - {served}
        getattr(candidate, harm)()
        with pytest.raises(ServiceFailed, match=message):
            finish(cluster, rollout)
    with pytest.raises(ServiceFailed, match=r"Its p50 latency is over 1.5 times"):
        finish(cluster, try_version(cluster, made / "slow", shadow=True, max_latency_ratio=1.5))
    load.assert_saw(200)


@pytest.mark.slow
def test_a_shadow_answers_no_client_and_reports_how_often_it_differs(cluster, made, load):
    with pytest.raises(ServiceFailed, match=r"(?s)of its answers differ.* (\d+) of the candidate's \1 answers differ"):
        finish(cluster, try_version(cluster, made / "triple", shadow=True, max_differing=0.5))
    assert finish(cluster, try_version(cluster, made / "double", shadow=True))["canary"]["differing"] == 0
    load.assert_saw(200)


@pytest.mark.slow
def test_with_airflow_down_a_canary_ends_by_itself_and_is_judged_later(cluster, made, first):
    [url], service = first["endpoints"], ServiceController(cluster, "m")
    rollout = try_version(cluster, made / "triple", duration=10)
    service.reconcile()
    eventually(lambda: factor(url) == 3)
    by_label = [http(f"{url}/v1/models/m/labels/{label}:predict", ROW, bearer())[1] for label in ("stable", "canary")]
    assert by_label == [{"predictions": [[2, 2]]}, {"predictions": [[3, 3]]}]
    # A client's own mistakes count against neither version.
    assert {http(url + PREDICT, {"instances": [["a"]]}, bearer())[0] for _ in range(50)} == {400}
    assert {factor(url) for _ in range(50)} == {2, 3}
    eventually(lambda: read_service_status(cluster, "m", rollout.replicas).has_passed(rollout))
    assert ({factor(url) for _ in range(30)}, len(model_processes(cluster))) == ({2}, 1)
    service.revisions.update(lambda record: record.replace(deadline=0))
    assert [each.version for each in Catalogue(cluster).entries("m") if each.to_json()["rolling_out_to"]] == [2]
    assert (finish(cluster, rollout)["canary"]["candidate"]["errors"], factor(url)) == (0, 3)
