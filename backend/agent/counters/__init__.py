"""What a job or a step uses, from cgroup v2, cgroup v1 or its processes, behind one interface."""
