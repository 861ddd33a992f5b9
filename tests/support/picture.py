"""A screen as a picture. Every character is put on its own cell, so no font can shift a column."""

import re
import subprocess
from html import escape

from rich.cells import cell_len

WIDE, TALL, MARGIN = 9, 19, 10
FONT_SIZE = WIDE / 0.60205  # the advance of DejaVu Sans Mono
LEVELS = "▁▂▃▄▅▆▇█"
BRAILLE_DOTS = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)]
RULES = {
    "─": "m0 9.5h9",
    "═": "m0 8h9m0 3h-9",
    "╌": "m1 9.5h2.5m2 0h2.5",
    "│": "m4.5 0v19",
    "┃": "m3.5 0v19m1 0v-19m1 0v19",
    "┤": "m4.5 0v19m0-9.5h-4.5",
    "├": "m4.5 0v19m0-9.5h4.5",
    "┬": "m0 9.5h9m-4.5 0v9.5",
    "└": "m4.5 0v9.5h4.5",
    "╭": "m4.5 19v-5q0-4.5 4.5-4.5",
    "╮": "m4.5 19v-5q0-4.5-4.5-4.5",
    "╰": "m4.5 0v5q0 4.5 4.5 4.5",
    "╯": "m4.5 0v5q0 4.5-4.5 4.5",
}


def _glyph(text, x, y, ink, style):
    if text in RULES:
        return f'<path d="M{x} {y}{RULES[text]}" stroke="{ink}" fill="none"/>'
    if len(text) == 1 and text in LEVELS:
        height = (TALL - 2) * (LEVELS.index(text) + 1) / 8
        return f'<rect x="{x}" y="{y + TALL - 1 - height}" width="{WIDE}" height="{height}" fill="{ink}"/>'
    if "⠀" <= text <= "⣿":
        dots = [dot for bit, dot in enumerate(BRAILLE_DOTS) if ord(text) >> bit & 1]
        return "".join(
            f'<circle cx="{x + 2.25 + 4.5 * a}" cy="{y + 2.4 + 4.75 * b}" r="1.5" fill="{ink}"/>'
            for a, b in dots
        )
    look = ' font-weight="bold"' * bool(style.bold) + ' text-decoration="underline"' * bool(style.underline)
    return f'<text x="{x}" y="{y + 14.5}" fill="{ink}"{look}>{escape(text)}</text>'


def svg(strips):
    papers, glyphs = [], []
    for row, strip in enumerate(strips):
        x, y = MARGIN, MARGIN + row * TALL
        for text, style, _ in strip:
            ink = style.color.get_truecolor().hex if style.color else "#777" if style.dim else "#ddd"
            paper = style.bgcolor.get_truecolor().hex if style.bgcolor else "#000"
            if style.reverse:
                ink, paper = paper, ink
            papers.append((x, y, cell_len(text) * WIDE, paper))
            for piece in re.findall(r"[!-~]+|.", text):
                if piece != " ":
                    glyphs.append(_glyph(piece, x, y, ink, style))
                x += cell_len(piece) * WIDE
    width, height = strips[0].cell_length * WIDE + 2 * MARGIN, len(strips) * TALL + 2 * MARGIN
    page = next(paper for _, y, _, paper in papers if y == MARGIN + TALL)
    rectangles = [
        f'<rect x="{x}" y="{y}" width="{w}" height="{TALL}" fill="{fill}"/>' for x, y, w, fill in papers
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'font-family="DejaVu Sans Mono" font-size="{FONT_SIZE:.3f}">'
        f'<rect width="100%" height="100%" rx="8" fill="{page}"/>{"".join(rectangles + glyphs)}</svg>'
    )


def save_png(strips, path):
    subprocess.run(["rsvg-convert", "-o", path], input=svg(strips).encode(), check=True)
