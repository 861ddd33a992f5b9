"""What a benchmark reports."""

from dataclasses import dataclass


@dataclass
class Figure:
    """A measure of corral, with a target that is either a ratio to a peer or a ceiling."""

    measure: str
    unit: str
    corral: float
    peer_name: str = ""
    peer: float | None = None
    times_better: float | None = None  # the target ratio
    at_most: float | None = None  # the target ceiling
    higher_is_better: bool = False

    @property
    def ratio(self):
        if self.peer is None:
            return None
        better, worse = (self.corral, self.peer) if self.higher_is_better else (self.peer, self.corral)
        return better / worse if worse else float("inf")

    @property
    def met(self):
        """None where there is no target."""
        if self.at_most is not None:
            return self.corral <= self.at_most
        return None if self.times_better is None or self.ratio is None else self.ratio >= self.times_better

    def row(self):
        """A line of a Markdown table."""
        peer = "" if self.peer is None else f"{self.peer_name} {self._amount(self.peer)}"
        ratio = "" if self.ratio is None else f"{self.ratio:,.1f}x"
        target = ""
        if self.at_most is not None:
            target = f"at most {self._amount(self.at_most)}"
        elif self.times_better is not None:
            target = f"{self.times_better:g}x"
        verdict = {True: "met", False: "**missed**", None: ""}[self.met]
        return f"| {self.measure} | {self._amount(self.corral)} | {peer} | {ratio} | {target} | {verdict} |"

    def _amount(self, value):
        return f"{value:,.0f} {self.unit}".strip() if value >= 100 else f"{value:.3g} {self.unit}".strip()
