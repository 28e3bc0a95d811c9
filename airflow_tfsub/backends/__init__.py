"""One contract for running replicas, and its implementations."""
