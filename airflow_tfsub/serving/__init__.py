"""Roll a service to a version of a model."""
