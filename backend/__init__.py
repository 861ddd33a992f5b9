"""Everything behind the console: the server, its record, and the agent that runs on nodes."""

__version__ = "0.1.0"
