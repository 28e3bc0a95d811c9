"""Find and clear away what no task will."""
