"""Three ways to hold a job's processes: cgroup v2, cgroup v1 and the process tree."""
