"""What each action on a job, node or queue asks, sends and reports."""
