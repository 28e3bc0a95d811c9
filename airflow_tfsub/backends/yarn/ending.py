"""Stop a job so that YARN's history tells the truth about it."""

from __future__ import annotations

from airflow_tfsub.backends.yarn.manager import Application
from airflow_tfsub.backends.yarn.observing import Observer
from airflow_tfsub.backends.yarn.signs import Signs

# An application master needs 5 s after its last container to record the verdict, and a kill would replace that.
VERDICT_SECONDS = 20.0


def let_end(application: Application, observer: Observer, signs: Signs, failed: bool) -> bool:
    """Whether the application will record its own true verdict in a moment, if it is not killed."""
    manager = observer.manager
    firsts = [signs.containers[name][0] for name in observer.replicas if name in signs.containers]
    if len(firsts) == len(observer.replicas) and all(each.exit_code is not None for each in firsts):
        return manager.age_of(max(each.exited_at for each in firsts)) < VERDICT_SECONDS
    if not failed or not application.master_runs or application.unmet:
        return False
    if signs.stopping_since:
        in_time = manager.age_of(signs.stopping_since) < VERDICT_SECONDS
    else:
        in_time = observer.folder.leave("stopping")
    if not in_time:
        return False
    # One that has ended meanwhile refuses the signal too.
    refused = {each for each in manager.containers(application) if not manager.signal(each, "GRACEFUL_SHUTDOWN")}
    return not (refused and refused & manager.containers(application))
