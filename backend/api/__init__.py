"""The typed messages of the server's socket, and its clients."""
