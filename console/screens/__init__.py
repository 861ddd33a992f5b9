"""The screens: which panes there are, and where they go at each size."""
