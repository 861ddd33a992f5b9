"""The SQL that reads OAR 2.5 and 3. States are cast because OAR 3 may keep them as enums."""

RECENT_JOBS = 1000  # finished ones to take in at the first read
RECENT_EVENTS = 200

# One JSON text a job: rows that have not changed are then recognised without being decoded.
_JOBS = """
SELECT json_build_array(
    j.job_id, coalesce(j.job_name, ''), j.job_user, j.queue_name, j.state::text, coalesce(j.message, ''),
    j.job_type::text, coalesce(j.command, ''), coalesce(j.launching_directory, ''),
    coalesce(j.stdout_file, ''), j.submission_time, j.start_time, j.stop_time, j.exit_code,
    (SELECT m.moldable_walltime FROM moldable_job_descriptions m WHERE m.moldable_job_id = j.job_id
     ORDER BY m.moldable_id = j.assigned_moldable_job DESC, m.moldable_id LIMIT 1),
    (SELECT json_agg(json_build_array(r.network_address, r.cpuset::text) ORDER BY r.resource_id)
     FROM assigned_resources a JOIN resources r USING (resource_id)
     WHERE a.moldable_job_id = j.assigned_moldable_job AND r.type = 'default' AND r.network_address <> ''),
    (SELECT json_agg(json_build_array(l.date_start, l.date_stop) ORDER BY l.job_state_log_id)
     FROM job_state_logs l
     WHERE j.start_time > 0 AND l.job_id = j.job_id AND l.job_state::text IN ('Suspended', 'Resuming')),
    j.start_time > 0 AND NOT EXISTS (
        SELECT FROM job_types t WHERE t.job_id = j.job_id AND t.type ~ '^(deploy|cosystem|noop)($|=)'),
    (SELECT e.type FROM event_logs e WHERE j.stop_time > 0 AND e.job_id = j.job_id
     AND e.description NOT LIKE '%%walltime changed%%'
     AND e.type NOT IN ('SWITCH_INTO_ERROR_STATE', 'SWITCH_INTO_TERMINATE_STATE', 'SEND_KILL_JOB')
     ORDER BY e.type = 'WALLTIME' DESC, e.type = 'FRAG_JOB_REQUEST' DESC, e.event_id DESC LIMIT 1),
    nullif(j.resubmit_job_id, 0))::text
FROM jobs j WHERE """

JOBS = (
    _JOBS
    + """j.job_id IN (
    SELECT job_id FROM jobs WHERE state IN (
        'Waiting', 'Hold', 'toLaunch', 'toError', 'toAckReservation', 'Launching', 'Running', 'Suspended',
        'Resuming', 'Finishing')
    UNION SELECT unnest(%(unfinished)s::bigint[])
    UNION SELECT job_id FROM jobs
          WHERE job_id > coalesce(%(newest)s::bigint, (SELECT max(job_id) FROM jobs) - %(recent)s::bigint))"""
)

JOB = _JOBS + "j.job_id = %(number)s::bigint"

# `since` is when a resource got its state, and when its drain last changed.
RESOURCES = """
SELECT r.network_address, r.resource_id, r.cpuset::text, r.state::text, r.drain::text = 'YES',
       r.available_upto > extract(epoch FROM now()),
       (SELECT max(date_start) FROM resource_logs l
        WHERE r.state::text <> 'Alive' AND l.resource_id = r.resource_id
        AND l.attribute = 'state' AND l.date_stop = 0),
       (SELECT max(date_start) FROM resource_logs l
        WHERE r.drain::text = 'YES' AND l.resource_id = r.resource_id
        AND l.attribute = 'drain' AND l.date_stop = 0)
FROM resources r WHERE r.type = 'default' AND r.network_address <> '' ORDER BY r.resource_id"""

QUEUES = "SELECT queue_name, priority, state::text FROM queues"

EVENTS = """
SELECT e.event_id, e.date, e.type, nullif(e.job_id, 0)::text,
       ARRAY(SELECT h.hostname::text FROM event_log_hostnames h WHERE h.event_id = e.event_id), e.description
FROM event_logs e
WHERE e.event_id > coalesce(%(after)s::bigint, (SELECT max(event_id) FROM event_logs) - %(recent)s::bigint)
ORDER BY e.event_id LIMIT 1000"""
