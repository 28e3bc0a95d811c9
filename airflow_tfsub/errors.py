"""Every error that this package raises on purpose. Retry policies can match on these classes."""

from __future__ import annotations

from typing import ClassVar


class TfsubError(Exception):
    """The base of them all. `permanent` says that trying again cannot help, so Airflow does not."""

    permanent: ClassVar[bool] = False


class SpecError(TfsubError, ValueError):
    """An argument, a job file or a connection is wrong. Nothing was started."""

    permanent = True


class FormatError(TfsubError):
    """A stored record is damaged, or was written by a newer release."""

    permanent = True


class Unavailable(TfsubError):
    """A cluster, a store or a package index did not answer. This says nothing about any job."""


class StorageRefused(Unavailable):
    """A store is full or read-only."""


class RequirementsError(TfsubError):
    """The requirements cannot be resolved."""

    permanent = True


class ModelError(TfsubError):
    """What was to be exported or served is not a whole SavedModel."""

    permanent = True


class ModelRejected(ModelError):
    """The model did not pass the gate."""


class ModelSuperseded(TfsubError):
    """A newer model, or a rollback, has taken the place that this one was to have. Its task is skipped."""

    permanent = True


class ServiceFailed(TfsubError):
    """A service did not come to serve the version asked for."""


class JobFailed(TfsubError):
    """A job ended without success. `restartable` says whether `max_restarts` applies."""

    restartable: ClassVar[bool] = False


class ReplicaFailed(JobFailed):
    """A replica exited with an error, was killed or vanished."""

    restartable = True


class ReplicaEvicted(ReplicaFailed):
    """The cluster took a replica away, as when a node is drained. A few restarts for this are not counted."""


class JobPreempted(JobFailed):
    """Its queue took the job's place for another. It is queued again, and the restart is not counted."""

    restartable = True


class CannotStart(JobFailed):
    """The cluster cannot start a replica: its image cannot be pulled, say, or a Secret is missing."""


class ScriptCannotRun(JobFailed):
    """The command cannot work as it stands: a missing module, say, or Keras 3's `fit` under a strategy."""

    permanent = True


class OutOfMemory(JobFailed):
    """A replica needed more memory than it has."""

    permanent = True


class JobKilled(JobFailed):
    """Somebody ended the job on purpose, from outside Airflow."""

    permanent = True


class JobInterrupted(JobFailed):
    """The task that waited for the job was stopped or gave up, and cancelled it."""


class JobTimeout(JobFailed):
    """The job ran for longer than `timeout`."""


class QueueTimeout(JobTimeout):
    """The job waited in a queue for longer than `queue_timeout`."""


class JobStalled(JobTimeout):
    """No replica wrote any output for `stall_timeout`."""

    restartable = True


class StartupTimeout(JobTimeout):
    """Not every replica had started its command within `startup_timeout`."""

    restartable = True
