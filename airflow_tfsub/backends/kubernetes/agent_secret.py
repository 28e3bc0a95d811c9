"""The Secret with the agent, which a namespace's launches share.

The API server keeps every Secret in memory, so a copy for each of some thousand queued jobs would overwhelm it.
"""

import hashlib

from airflow_tfsub.backends.base import as_unavailable
from airflow_tfsub.backends.kubernetes import submitting
from airflow_tfsub.backends.kubernetes.api import SECRET, Api, base64_data
from airflow_tfsub.remote.protocol.pod_layout import AGENT_FILE
from airflow_tfsub.storage.workspace import Workspace

LABEL = "airflow-tfsub/agent"


def name_for(agent_uri: str) -> str:
    """Return the Secret's name. The URI holds the hash of the agent's code, so each release has its own Secret."""
    return f"tfsub-agent-{hashlib.sha256(agent_uri.encode()).hexdigest()[:16]}"


def ensure(api: Api, namespace: str, agent_uri: str, workspace: Workspace) -> None:
    """Create the Secret unless it exists. It has no owner, and outlives the launch that creates it."""
    metadata = {"name": name_for(agent_uri), "namespace": namespace, "labels": {LABEL: "true"}}
    empty = SECRET.new(metadata, immutable=True)
    with submitting.refusals(empty):
        # A real create goes into etcd's log even if the name is taken, and a get would send the whole agent back.
        if api.create(empty, dryRun="All") is None:
            return
    with as_unavailable():
        agent = workspace.store.read(agent_uri)
    submitting.create_object(api, {**empty, "data": base64_data({AGENT_FILE: agent})})
