"""What a person touches: the terminal console and the command line."""
