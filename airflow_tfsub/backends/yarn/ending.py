"""Stop a job so that YARN's history records its true outcome."""

from airflow_tfsub.backends.yarn.manager import Application, ResourceManager
from airflow_tfsub.backends.yarn.markers import Markers
from airflow_tfsub.backends.yarn.status import YarnStatusReader
from airflow_tfsub.remote.fs.retry import wait_until

# An application master needs 5 s after its last container to record the verdict, and a kill would replace that.
VERDICT_SECONDS = 20.0
# A kill takes a moment to show.
KILL_SECONDS = 5.0


def will_end_by_itself(application: Application, reader: YarnStatusReader, markers: Markers, failed: bool) -> bool:
    """Tell whether the application will soon record its true verdict. If it `failed`, stop its containers for that."""
    manager, clock = reader.manager, reader.hdfs_clock
    if (since_exit := _since_last_exit(reader, markers)) is not None:
        return since_exit < VERDICT_SECONDS
    if not failed or not application.master_runs or application.unmet:
        return False
    if markers.stopping_since:
        in_time = clock.age_of(markers.stopping_since) < VERDICT_SECONDS
    else:
        in_time = reader.folder.write_marker("stopping")
    if not in_time:
        return False
    # One that has ended meanwhile refuses the signal too.
    refused = {each for each in manager.containers(application) if not manager.signal(each, "GRACEFUL_SHUTDOWN")}
    return not (refused and refused & manager.containers(application))


def await_final_status(
    manager: ResourceManager, application: Application, reader: YarnStatusReader | None, markers: Markers
) -> Application | None:
    """Wait for the end of an application that was killed or whose replicas have exited, and return its last status.

    An application master that outstays its replicas is killed. Hadoop 3.3.0's may miss an exit, and never end.
    """

    def has_ended() -> bool:
        current = manager.application(application.id)
        return not current or bool(current.final_status)

    since_exit = _since_last_exit(reader, markers) if reader and not reader.service else None
    if since_exit is not None and not wait_until(has_ended, VERDICT_SECONDS - since_exit, 0.5):
        manager.kill(application, "All of its replicas have exited.")
    wait_until(has_ended, KILL_SECONDS, 0.5)
    return manager.application(application.id)


def _since_last_exit(reader: YarnStatusReader, markers: Markers) -> float | None:
    """Return the seconds since a job's last replica exited, or None if one has yet to."""
    firsts = [markers.containers[name][0] for name in reader.replicas if name in markers.containers]
    if len(firsts) < len(reader.replicas) or any(each.exit_code is None for each in firsts):
        return None
    return reader.hdfs_clock.age_of(max(each.exited_at for each in firsts))
