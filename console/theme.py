"""What each role of a span looks like. A span's roles are words: `bad bold`, `dim cursor`."""

from rich.style import Style

SERIES = 6  # roles series0… tell lines and jobs apart

# Each colour is a pair: dark theme, light theme.
_INKS = {
    "text": ("#d5dae3", "#22272e"),
    "dim": ("#8b94a5", "#626c7a"),
    "faint": ("#454e5e", "#b6bdc8"),
    "accent": ("#6cb6ff", "#0a5fc2"),
    "good": ("#6fd08c", "#187a3a"),
    "warn": ("#f0c05a", "#946200"),
    "bad": ("#ff7b72", "#c9222e"),
    "paused": ("#c9a2ff", "#7b3fd1"),
    "cpu": ("#4fd1d9", "#08788a"),
    "mem": ("#e99ad0", "#b0308a"),
    "series0": ("#6cb6ff", "#0a5fc2"),
    "series1": ("#ffa657", "#b85400"),
    "series2": ("#6fd08c", "#187a3a"),
    "series3": ("#e99ad0", "#b0308a"),
    "series4": ("#4fd1d9", "#08788a"),
    "series5": ("#c9a2ff", "#7b3fd1"),
    "heat0": ("#4a7dbd", "#6f9fd8"),
    "heat1": ("#4fb8c4", "#1d93a3"),
    "heat2": ("#6fd08c", "#2e9a50"),
    "heat3": ("#f0c05a", "#c98a00"),
    "heat4": ("#ff7b72", "#c9222e"),
}
_PAPERS = {
    "page": ("#14171d", "#fbfbfc"),
    "band": ("#20252f", "#e9ecf1"),
    "cursor": ("#28436b", "#cbe0fa"),
    "resting": ("#232a36", "#edf0f5"),  # the cursor of a pane that is not the active one
    "shade": ("#2b2440", "#ece3fa"),
}
_EFFECTS = {"bold": Style(bold=True), "reverse": Style(reverse=True), "underline": Style(underline=True)}
_WITHOUT_COLOUR = _EFFECTS | {
    "cursor": Style(reverse=True, dim=False),
    "resting": Style(underline=True),
    "faint": Style(dim=True),
    "accent": Style(bold=True),
    "bad": Style(bold=True),
}


class Palette(dict[str, Style]):
    """Styles by roles. A `grey` palette draws data that is no longer live."""

    def __init__(self, theme: str, colour: bool, grey: bool = False) -> None:
        self._side = int(theme == "light")
        self._colour = colour
        self._grey = grey

    def __missing__(self, roles: str) -> Style:
        styles = [self._style(role) for role in ("text", "page", *roles.split())]
        style = self[roles] = Style.combine(styles)
        return style

    def _style(self, role: str) -> Style:
        if not self._colour:
            return Style(dim=True) if self._grey else _WITHOUT_COLOUR.get(role, Style())
        if role in _INKS:
            return Style(color=_INKS["dim" if self._grey and role != "faint" else role][self._side])
        if role in _PAPERS:
            return Style(bgcolor=_PAPERS["resting" if self._grey and role == "cursor" else role][self._side])
        return _EFFECTS[role]


def heat(fraction: float) -> str:
    return f"heat{sum(fraction >= step for step in (0.15, 0.4, 0.7, 0.9))}"


def series(index: int) -> str:
    return f"series{index % SERIES}"
