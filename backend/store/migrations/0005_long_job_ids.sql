-- The id of a Slurm array lists its waiting tasks, and can be longer than an entry of a B-tree may be.
DROP INDEX jobs_by_id;
CREATE INDEX jobs_by_id ON jobs USING hash (id);
