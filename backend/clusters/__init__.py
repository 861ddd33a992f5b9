"""The kinds of cluster, behind one interface."""
