"""The wording of sizes and durations, and the kernel's lists of CPUs. The model uses them too."""

SIZE_UNITS = "bkmgtp"


def format_size(size: float) -> str:
    """Such as 512 MiB or 1.5 GiB."""
    power = 0
    while size >= 1023.5 and power < len(SIZE_UNITS) - 1:
        size /= 1024
        power += 1
    number = f"{size:.1f}".removesuffix(".0") if size < 100 and power else f"{size:.0f}"
    return f"{number} {SIZE_UNITS[power].upper()}iB" if power else f"{number} B"


def format_duration(seconds: float) -> str:
    """The two largest units, such as 45s, 3m20s or 2d4h."""
    if 0 < seconds < 10:
        return f"{round(seconds, 1) or round(seconds, 3):g}s"
    whole = round(seconds)
    for large, small, per_large, per_small in (
        ("d", "h", 86400, 3600),
        ("h", "m", 3600, 60),
        ("m", "s", 60, 1),
    ):
        if whole >= per_large:
            rest = whole % per_large // per_small
            return f"{whole // per_large}{large}" + (f"{rest}{small}" if rest else "")
    return f"{whole}s"


def parse_cpu_list(text: str) -> list[int]:
    """Such as "0-3,8", or nothing. Spans may overlap, and come in any order."""
    parts = (part.partition("-") for part in text.strip().split(",") if part)
    cpus: list[int] = []
    for first, last in sorted((int(first), int(last or first)) for first, _, last in parts):
        cpus.extend(range(max(first, cpus[-1] + 1 if cpus else 0), last + 1))
    return cpus
