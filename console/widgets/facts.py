"""The labelled lines that describe a job or a node."""

from console.spans import Line, hanging


def fact(label: str, text: str, width: int, roles: str = "") -> list[Line]:
    return hanging(((f"{label:<9}", "dim"),), text, roles, width) if text else []


def listed(*parts: object) -> str:
    """Joins the texts, and skips what a failed `condition and text` left in their place."""
    return ", ".join(part for part in parts if part and isinstance(part, str))
