-- For `name:` in a filter, whole or with a star at the end.
CREATE INDEX jobs_ended_by_name ON jobs (lower(name COLLATE "C")) WHERE ended IS NOT NULL;
