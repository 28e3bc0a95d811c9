"""What a service's replicas say that they serve."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from typing import Any

from airflow_tfsub.agent.base import HEARTBEAT_SECONDS
from airflow_tfsub.agent.meeting import address
from airflow_tfsub.agent.plan import ENDED, RUNNING, Report
from airflow_tfsub.backends.contract import Observation, State
from airflow_tfsub.backends.output import last_lines, quoted
from airflow_tfsub.backends.site import Site
from airflow_tfsub.serving.planning import launch_folder, make_launch
from airflow_tfsub.serving.record import Replicas, Rollout
from airflow_tfsub.storage.records import read_report

STALE_SECONDS = 6 * HEARTBEAT_SECONDS
# Longer than a restart or a storage's failover takes.
MUTE_SECONDS = 600.0


@dataclass(frozen=True)
class Status:
    site: Site
    service: str
    replicas: Replicas
    observation: Observation
    reports: dict[str, Report | None]

    @classmethod
    def look(cls, site: Site, service: str, replicas: Replicas) -> Status:
        observation = site.backend.observe(replicas.launch)
        folder = launch_folder(site.workspace, service, replicas.launch)
        return cls(site, service, replicas, observation, {name: read_report(folder, name) for name in replicas.names})

    @property
    def is_mute(self) -> bool:
        """One would not learn of a rollout either, or is gone and does not come back."""
        return any(report and time.time() - report.heartbeat > MUTE_SECONDS for report in self.reports.values())

    @property
    def has_life(self) -> bool:
        return any(map(_is_fresh, self.reports.values()))

    def has_passed(self, rollout: Rollout) -> bool:
        return all(report and report.answered == rollout.id for report in self.reports.values())

    def not_serving(self, version: int, request: str | None = None) -> list[str]:
        def serves(name: str, report: Report | None) -> bool:
            status = self.observation.replicas.get(name)
            if (
                self.observation.gone
                or report is None
                or (status and not (status.state == State.RUNNING and status.ready))
            ):
                return False
            return _is_fresh(report) and report.version == version and request in (None, report.answered)

        return [name for name, report in self.reports.items() if not serves(name, report)]

    def problem(self, rollout: Rollout) -> str | None:
        """Why the rollout cannot succeed, if that is clear."""
        for name, report in self.reports.items():
            status = self.observation.replicas.get(name)
            if report and report.refused == rollout.id:
                return self.with_lines(name, f"{name}: {report.refusal or 'it was stopped.'}")
            if status and status.state == State.ENDED and not (report and (report.answered or report.stage == ENDED)):
                return self.with_lines(
                    name, f"{name} did not start: {status.reason or f'exit code {status.exit_code}'}."
                )
        if self.observation.stuck:
            return self.observation.reason
        if self.observation.state == State.ENDED:
            return f"Its replicas were stopped. {self.observation.reason or ''}".strip()
        return None

    def with_lines(self, name: str, problem: str) -> str:
        folder = launch_folder(self.site.workspace, self.service, self.replicas.launch)
        lines = last_lines(self.site.backend, self.replicas.launch, folder, name)
        return f"{problem}\nIts last lines:\n{quoted(lines)}" if lines else problem

    def result(self, version: int) -> dict[str, Any]:
        """Endpoints are the cluster's names for the service where it has any, and else the replicas' addresses."""
        lacking, spec = self.not_serving(version), self.replicas.spec
        reports = [report for name, report in self.reports.items() if report and name not in lacking]
        own, own_grpc = _addresses([(report.host, report) for report in reports])
        urls, grpc = self.site.backend.addresses(make_launch(self.site, self.service, self.replicas))
        if spec.dns_name and reports and reports[0].dns_name:
            # Without an index, the name stands for all replicas.
            urls, grpc = _addresses([(re.sub(r"-\d+\.", ".", reports[0].dns_name, count=1), reports[0])])
        return {
            "name": self.service,
            "model": self.replicas.model or None,
            "version": version or None,
            "endpoints": urls or own,
            "grpc_endpoints": grpc if urls else own_grpc,
            "replicas": own,
            "server": reports[0].server if reports else None,
        }


def _is_fresh(report: Report | None) -> bool:
    return report is not None and report.stage == RUNNING and time.time() - report.heartbeat < STALE_SECONDS


def _addresses(hosts: list[tuple[str, Report]]) -> tuple[list[str], list[str]]:
    urls = [f"http://{address(host, report.port)}" for host, report in hosts]
    return urls, [address(host, report.grpc_port) for host, report in hosts if report.grpc_port]
