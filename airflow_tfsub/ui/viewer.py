"""What Airflow's database says of jobs and models, as far as a user may see it."""

from __future__ import annotations

import json
from typing import Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.base_auth_manager import BaseAuthManager
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.models.dag import DagModel
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from fastapi import HTTPException
from sqlalchemy import Text, cast, select

from airflow_tfsub.hooks.display import JOB_KEY, MODELS_KEY


class Viewer:
    def __init__(self, user: BaseUser) -> None:
        self._user = user
        self._manager: BaseAuthManager[BaseUser] = get_auth_manager()
        self._answers: dict[tuple[str, DagAccessEntity | None], bool] = {}

    def may_read(self, dag_id: str, part: DagAccessEntity | None = None) -> bool:
        if (dag_id, part) not in self._answers:
            details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id))
            self._answers[dag_id, part] = self._manager.is_authorized_dag(
                method="GET", access_entity=part, details=details, user=self._user
            )
        return self._answers[dag_id, part]

    def require_tasks_of(self, dag_id: str) -> None:
        if not (dag_id and self.may_read(dag_id) and self.may_read(dag_id, DagAccessEntity.TASK_INSTANCE)):
            raise HTTPException(403, "This needs the right to read the DAG and its task instances.")

    def may_read_logs(self, dag_id: str) -> bool:
        return self.may_read(dag_id, DagAccessEntity.TASK_LOGS)

    def job_of(self, dag_id: str, run_id: str, task_id: str, map_index: int) -> tuple[str, str] | None:
        """Its connection and its name."""
        self.require_tasks_of(dag_id)
        task = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}
        with create_session() as session:
            found = _plain(session.scalar(select(XComModel.value).filter_by(key=JOB_KEY, **task)))
        return (str(found.get("conn_id")), str(found.get("job"))) if isinstance(found, dict) else None

    def export_connections(self) -> list[str]:
        query = select(XComModel.dag_id, cast(XComModel.value, Text)).where(XComModel.key == MODELS_KEY).distinct()
        with create_session() as session:
            used = session.execute(query).all()
        return sorted({str(_plain(value)) for dag_id, value in used if self.may_read(dag_id)})


def _plain(value: Any) -> Any:
    """Airflow stores JSON, or JSON that is the text of JSON. Nothing here makes objects of it."""
    try:
        return _plain(json.loads(value)) if isinstance(value, str) and value[:1] in '"{' else value
    except ValueError:
        return value
