import json
import os
import stat
import zipfile
from contextlib import contextmanager

import psycopg
import pytest

from backend.config import schema
from backend.config.home import Home
from backend.model.errors import CorralError
from backend.store.backup import backup, restore
from backend.store.catalogue import our_objects
from backend.store.embedded import Embedded
from backend.store.migrate import WRITER_LOCK, migrations

AWKWARD = "tab\t line\n \\N \\. é"
FILL = """
    INSERT INTO events SELECT n, now(), 'TEST', NULL, NULL, '{n1}', 'root', md5(n::text)
    FROM generate_series(1, 2000) n;
    INSERT INTO outbox (record) VALUES ('{}');
    UPDATE cluster SET last_job = 7;
    CREATE TABLE blocks_2030 PARTITION OF sample_blocks FOR VALUES FROM ('2030-01-01') TO ('2030-01-02');
    INSERT INTO sample_blocks VALUES (1, '2030-01-01 12:00', 60, 'n1', '\\x00ff0a');
"""


def contents(conn):
    query = "SELECT coalesce(array_agg(t::text ORDER BY t::text), '{{}}') FROM {} t"
    tables = [name for kind, name in our_objects() if kind == "TABLE"]
    return {table: conn.execute(query.format(table)).fetchone()[0] for table in tables}


@pytest.fixture
def conn(database, dsn):
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute(FILL)
        conn.execute("INSERT INTO launches VALUES (1, %s)", [AWKWARD])
        yield conn


@pytest.fixture
def site(dsn, tmp_path):
    return schema.Config(database=schema.Database(dsn=dsn)), Home(tmp_path / "site")


@pytest.fixture
def file(conn, site, tmp_path):
    backup(*site, tmp_path / "my backup")
    return tmp_path / "my backup"


@contextmanager
def connected(home):
    server = Embedded(home)
    try:
        server.start()
        with psycopg.connect(server.dsn, autocommit=True) as conn:
            yield conn
    finally:
        server.stop()


def test_a_backup_covers_all_that_the_migrations_make(conn):
    made = conn.execute(
        "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace"
        " AND relkind IN ('r', 'p', 'v', 'm') AND NOT relispartition"
    )
    assert {name for (name,) in made} - {name for _, name in our_objects()} == {"migrations"}


def test_a_restore_brings_back_the_data_and_leaves_the_sites_own_tables(conn, site, file):
    saved = contents(conn)
    conn.execute(
        "DELETE FROM events; INSERT INTO marks VALUES ('later', '1'); CREATE TABLE theirs AS SELECT 1"
    )
    restore(*site, file)
    assert contents(conn) == saved
    assert conn.execute("SELECT * FROM theirs").fetchall() == [(1,)]
    assert conn.execute("INSERT INTO outbox (record) VALUES ('{}') RETURNING id").fetchone() == (2,)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "definition",
    [
        "CREATE VIEW theirs AS SELECT key FROM jobs",
        "CREATE TABLE theirs (node text REFERENCES nodes)",
        "CREATE INDEX theirs ON events (actor)",
        "CREATE POLICY theirs ON jobs USING (true)",
    ],
)
def test_a_restore_is_refused_if_it_would_drop_something_of_the_sites(conn, site, file, definition):
    conn.execute(f"INSERT INTO marks VALUES ('later', '1'); {definition}")
    before = contents(conn)
    with pytest.raises(CorralError, match=r"not corral's: .*theirs"):
        restore(*site, file)
    assert contents(conn) == before


def test_a_restore_keeps_the_grants(conn, site, file):
    conn.execute("GRANT SELECT ON sample_minutes TO pg_monitor; GRANT SELECT (key, name) ON jobs TO PUBLIC")
    restore(*site, file)
    allowed = conn.execute(
        "SELECT has_table_privilege('pg_monitor', 'sample_minutes', 'SELECT'),"
        " has_column_privilege('pg_monitor', 'jobs', 'name', 'SELECT'),"
        " has_column_privilege('pg_monitor', 'jobs', 'record', 'SELECT')"
    )
    assert allowed.fetchone() == (True, True, False)


def test_job_ids_are_not_given_out_twice(conn, site, file):
    conn.execute("UPDATE cluster SET last_job = 30")
    restore(*site, file)
    assert conn.execute("SELECT last_job FROM cluster").fetchone() == (30,)


def test_it_moves_to_a_new_embedded_server_and_back(conn, site, file, tmp_path):
    home = Home(tmp_path / "new")
    with pytest.raises(CorralError, match="nothing to back up"):
        backup(schema.Config(), home, tmp_path / "nothing")
    restore(schema.Config(), home, file)
    assert Embedded(home).pid is None
    with connected(home) as embedded:
        embedded.execute("INSERT INTO marks VALUES ('moved', '1')")
        backup(schema.Config(), home, file)
        expected = contents(embedded)
    restore(*site, file)
    assert contents(conn) == expected
    assert expected["marks"] and expected["sample_blocks"]


def test_a_running_server_allows_a_backup_but_no_restore(conn, site, file):
    conn.execute("SELECT pg_advisory_lock(%s)", [WRITER_LOCK])
    backup(*site, file)
    with pytest.raises(CorralError, match="corral down"):
        restore(*site, file)


def edited(file, edit):
    """A copy in which `edit(members, manifest)` has changed things."""
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["corral-backup.json"])
    edit(members, manifest)
    with zipfile.ZipFile(file.with_name("edited"), "w") as archive:
        for name, data in (members | {"corral-backup.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    return file.with_name("edited").read_bytes()


def test_a_bad_file_loses_nothing(conn, site, file):
    conn.execute("INSERT INTO marks VALUES ('later', '1')")
    before, whole = contents(conn), file.read_bytes()
    middle, flags = len(whole) // 2, whole.index(b"PK\1\2") + 8  # the first says "encrypted"
    bad = {
        b"": "not a corral backup",
        whole[:middle]: "damaged",
        whole[:middle] + b"oops" + whole[middle + 4 :]: "damaged",
        whole[:flags] + b"\1" + whole[flags + 1 :]: "damaged",
        edited(file, lambda members, _: members.pop("tables/outbox")): "damaged",
        edited(file, lambda members, _: members.update({"tables/outbox": "x\ty\n"})): "nothing was changed",
        edited(file, lambda _, manifest: manifest["migrations"].append(900)): "from a newer corral",
        edited(file, lambda _, manifest: manifest["tables"][0].update(name="migrations")): "damaged",
        edited(file, lambda _, manifest: manifest["tables"][-1].update(bound="DEFAULT; COMMIT")): "damaged",
    }
    for data, complaint in bad.items():
        file.write_bytes(data)
        with pytest.raises(CorralError, match=complaint):
            restore(*site, file)
        assert contents(conn) == before
    with pytest.raises(CorralError, match="No such file"):
        restore(*site, file.with_name("absent"))


def test_an_older_backup_is_migrated(conn, site, file):
    def first_schema_only(members, manifest):
        first = migrations()[1].read_text()
        manifest["migrations"] = [1]
        manifest["tables"] = [
            table
            for table in manifest["tables"]
            if f"CREATE TABLE {table['name']} " in first and all(name in first for name in table["columns"])
        ]

    file.write_bytes(edited(file, first_schema_only))
    restore(*site, file)
    assert {number for (number,) in conn.execute("SELECT number FROM migrations")} == migrations().keys()
    assert len(contents(conn)["events"]) == 2000


def test_a_newer_database_is_neither_saved_nor_replaced(conn, site, file):
    conn.execute("INSERT INTO migrations VALUES (900)")
    saved = file.read_bytes()
    for action in (backup, restore):
        with pytest.raises(CorralError, match="the database is from a newer corral"):
            action(*site, file)
    assert (os.listdir(file.parent), file.read_bytes()) == ([file.name], saved)


def test_only_an_earlier_backup_is_overwritten(site, file, tmp_path):
    (tmp_path / "thesis").write_text("precious")
    (tmp_path / "link").symlink_to(file)
    os.mkfifo(tmp_path / "pipe")
    for name in ("thesis", "link", "pipe", "."):
        with pytest.raises(CorralError, match="not an earlier backup"):
            backup(*site, tmp_path / name)
    assert (tmp_path / "thesis").read_text() == "precious"


def test_a_cluster_comes_back_from_its_backup(corral):
    corral.up()
    kept = corral.run("--hold", "--", "echo", "restored")
    corral.cli("backup", "saved")
    later = corral.run("--hold", "--", "true")
    assert "corral down" in corral.cli("restore", "saved", status=1).stderr
    corral.down()
    corral.cli("restore", "saved")
    corral.up()
    assert [job["id"] for job in corral.json("jobs", "--all")] == [kept]
    assert int(corral.run("--hold", "--", "true")) > int(later)
    corral.cli("resume", kept)
    assert corral.cli("logs", "-f", kept).stdout == "restored\n"
