-- Jobs, nodes, queues and events. Each `record` is the whole object; other columns repeat parts of it for queries.

CREATE TABLE cluster (
    id text NOT NULL,
    revision bigint NOT NULL,  -- counts commits, so that one whose answer was lost can be recognised
    last_job bigint NOT NULL
);
INSERT INTO cluster VALUES (substr(md5(random()::text || clock_timestamp()::text), 1, 8), 0, 0);

CREATE TABLE jobs (
    key bigint PRIMARY KEY,
    id text NOT NULL,
    name text NOT NULL,
    user_name text NOT NULL,
    uid bigint NOT NULL,
    queue text NOT NULL,
    state text NOT NULL,
    nodes text[] NOT NULL,
    submitted timestamptz NOT NULL,
    started timestamptz,
    ended timestamptz,  -- null while it is unfinished
    exit_status integer,
    record jsonb NOT NULL
);
CREATE INDEX jobs_by_id ON jobs (id);
CREATE INDEX jobs_unfinished ON jobs (key) WHERE ended IS NULL;
CREATE INDEX jobs_by_end ON jobs (ended) WHERE ended IS NOT NULL;
CREATE INDEX jobs_ended_by_user ON jobs (user_name, key) WHERE ended IS NOT NULL;
CREATE INDEX jobs_ended_by_node ON jobs USING gin (nodes) WHERE ended IS NOT NULL;

-- Commands and environments, apart from jobs because they are large and may hold secrets.
CREATE TABLE launches (
    job_key bigint PRIMARY KEY,
    record text NOT NULL
);

CREATE TABLE nodes (name text PRIMARY KEY, record jsonb NOT NULL);
CREATE TABLE queues (name text PRIMARY KEY, record jsonb NOT NULL);

-- Small durable values, such as how far a stream has been read.
CREATE TABLE marks (name text PRIMARY KEY, record jsonb NOT NULL);

CREATE TABLE events (
    id bigint PRIMARY KEY,
    time timestamptz NOT NULL,
    type text NOT NULL,
    job text,
    job_key bigint,
    nodes text[] NOT NULL,
    actor text NOT NULL,
    message text NOT NULL
);
CREATE INDEX events_by_job ON events (job_key, id) WHERE job_key IS NOT NULL;
CREATE INDEX events_by_node ON events USING gin (nodes) WHERE nodes <> '{}';

-- Notices not yet sent.
CREATE TABLE outbox (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    record jsonb NOT NULL
);
