"""Let a trained model into the repository, knowing what the services do with its other versions."""
