"""The configuration file and the home folder."""
