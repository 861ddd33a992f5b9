"""OAR: read from its PostgreSQL database, changed through its commands."""
