"""What is sampled and how long it is kept."""

from backend.config.values import Duration, Section


class History(Section, kw_only=True):
    full_resolution: Duration = Duration(24 * 3600)
    per_minute: Duration = Duration(30 * 24 * 3600)


class Sensor(Section, kw_only=True):
    name: str
    command: str


class Prometheus(Section, kw_only=True):
    listen: str | None = None  # HOST:PORT
