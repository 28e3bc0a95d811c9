"""See a job through from its spec to a verdict."""
