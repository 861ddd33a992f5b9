CREATE TABLE heal_runs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    node text NOT NULL,
    ended boolean NOT NULL DEFAULT false,
    record jsonb NOT NULL
);
CREATE INDEX heal_runs_by_node ON heal_runs (node, id);

-- The channels that have taken a notice, so that one which fails makes no other repeat itself.
ALTER TABLE outbox ADD COLUMN sent_by text[] NOT NULL DEFAULT '{}';
