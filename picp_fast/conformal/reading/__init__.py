"""From whatever the user passes as data to batches of numbered fields, shared among the processes."""
