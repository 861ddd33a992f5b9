"""What a job is on a node. `service.Jobs` is the way in; keepers import this package, so it stays empty."""
