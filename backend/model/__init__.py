"""Jobs, nodes, events and the rules between them. No I/O."""
