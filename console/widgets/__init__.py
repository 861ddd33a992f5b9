"""Panes and dialogs. Each draws lines of spans, so no text ever meets a markup parser."""
