"""What a task waits for, and the trigger that waits for it while the task is deferred."""
