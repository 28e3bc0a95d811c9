"""The Secret with the agent, which a namespace's launches share.

The API server keeps every Secret in memory, so a copy for each of some thousand queued jobs would overwhelm it.
"""

import hashlib

from airflow_tfsub.backends.base import as_unavailable
from airflow_tfsub.backends.kubernetes.api import SECRET, Object, base64_data
from airflow_tfsub.remote.protocol.pod_layout import AGENT_FILE
from airflow_tfsub.storage.workspace import Workspace

LABEL = "airflow-tfsub/agent"


def name_for(agent_uri: str) -> str:
    """Return the Secret's name. The URI holds the hash of the agent's code, so each release has its own Secret."""
    return f"tfsub-agent-{hashlib.sha256(agent_uri.encode()).hexdigest()[:16]}"


def build(agent_uri: str, namespace: str, workspace: Workspace) -> Object:
    """Return the Secret. It has no owner, and outlives the launch that creates it."""
    with as_unavailable():
        agent = workspace.store.read(agent_uri)
    metadata = {"name": name_for(agent_uri), "namespace": namespace, "labels": {LABEL: "true"}}
    return SECRET.new(metadata, immutable=True, data=base64_data({AGENT_FILE: agent}))
