-- Samples. A job_key of 0 is the node itself. The server creates and drops the partitions.

-- Each second's CPU and memory, encoded as in agent/samples.py: a minute a row, later packed into quarter hours.
CREATE TABLE sample_blocks (
    job_key bigint NOT NULL,
    time timestamptz NOT NULL,
    seconds smallint NOT NULL,
    node text COLLATE "C" NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (job_key, node, time, seconds)
) PARTITION BY RANGE (time);

CREATE TABLE sample_minutes (
    job_key bigint NOT NULL,
    time timestamptz NOT NULL,
    seconds smallint NOT NULL,
    node text COLLATE "C" NOT NULL,
    cpu_mean real, cpu_max real,
    mem_mean real, mem_max real,
    cache_mean real, cache_max real,
    swap_mean real, swap_max real,
    major_faults_mean real, major_faults_max real,
    cpu_user_mean real, cpu_user_max real,
    cpu_system_mean real, cpu_system_max real,
    disk_read_mean real, disk_read_max real,
    disk_write_mean real, disk_write_max real,
    pressure_cpu_mean real, pressure_cpu_max real,
    pressure_mem_mean real, pressure_mem_max real,
    pressure_io_mean real, pressure_io_max real,
    threads_mean real, threads_max real,
    processes_mean real, processes_max real,
    vmem_mean real, vmem_max real,
    forks_mean real, forks_max real,
    load_mean smallint[], load_max smallint[],
    PRIMARY KEY (job_key, node, time)
) PARTITION BY RANGE (time);

-- Network interfaces and sensors.
CREATE TABLE sample_named (
    job_key bigint NOT NULL,
    time timestamptz NOT NULL,
    mean real NOT NULL,
    max real NOT NULL,
    node text COLLATE "C" NOT NULL,
    metric text COLLATE "C" NOT NULL,
    PRIMARY KEY (job_key, node, metric, time)
) PARTITION BY RANGE (time);

-- Maxima for long and wide graphs: each hour's, and with node '' the sum over a job's `nodes` nodes,
-- by the minute and by the hour. `step` is in seconds.
CREATE TABLE sample_peaks (
    job_key bigint NOT NULL,
    time timestamptz NOT NULL,
    nodes integer NOT NULL,
    step smallint NOT NULL,
    node text COLLATE "C" NOT NULL,
    cpu_max real, mem_max real, cache_max real, swap_max real,
    major_faults_max real, cpu_user_max real, cpu_system_max real, disk_read_max real,
    disk_write_max real, pressure_cpu_max real, pressure_mem_max real, pressure_io_max real,
    threads_max real, processes_max real, vmem_max real, forks_max real,
    PRIMARY KEY (job_key, node, step, time)
) PARTITION BY RANGE (time);

CREATE TABLE sample_named_peaks (
    job_key bigint NOT NULL,
    time timestamptz NOT NULL,
    nodes integer NOT NULL,
    max real NOT NULL,
    step smallint NOT NULL,
    node text COLLATE "C" NOT NULL,
    metric text COLLATE "C" NOT NULL,
    PRIMARY KEY (job_key, node, step, metric, time)
) PARTITION BY RANGE (time);
