"""The cluster whose jobs corral places and runs itself."""
