"""SavedModels, their metrics, and the versioned repository that they are exported to."""
