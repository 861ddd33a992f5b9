"""Which of a database's objects are corral's. A site may keep its own beside them."""

import re
from typing import Any

import psycopg

from backend.model.errors import CorralError
from backend.store.database import Connection
from backend.store.migrate import migrations

# What DROP would take along without a word. It refuses by itself for views, foreign keys and the like.
_ATTACHED = """
    SELECT DISTINCT pg_describe_object(d.classid, d.objid, 0)
    FROM pg_depend d
    LEFT JOIN pg_class i ON d.classid = 'pg_class'::regclass AND i.oid = d.objid AND i.relkind IN ('i', 'I')
    WHERE d.refclassid = 'pg_class'::regclass AND d.deptype = 'a'
      AND d.refobjid IN (SELECT to_regclass(unnest(%s::text[])))
      AND (i.relname <> ALL(%s::text[])
           OR d.classid::regclass::text IN ('pg_trigger', 'pg_policy', 'pg_rewrite', 'pg_publication_rel'))
    ORDER BY 1
"""
_GRANTS = """
    SELECT format('GRANT %%s %%s ON %%s TO %%s %%s', a.privilege_type, o.columns, c.oid::regclass,
                  CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END,
                  CASE WHEN a.is_grantable THEN 'WITH GRANT OPTION' END)
    FROM pg_class c,
         LATERAL (SELECT c.relacl, '' UNION ALL
                  SELECT attacl, format('(%%I)', attname) FROM pg_attribute
                  WHERE attrelid = c.oid AND NOT attisdropped) o (acl, columns),
         aclexplode(o.acl) a
    WHERE c.oid IN (SELECT to_regclass(unnest(%s::text[]))) AND a.grantee <> c.relowner
"""


def _in_migrations(pattern: str) -> list[Any]:
    return [found for file in migrations().values() for found in re.findall(pattern, file.read_text(), re.M)]


def our_objects() -> list[tuple[str, str]]:
    """The kind and name of all that the migrations create."""
    return _in_migrations(r"^CREATE (?:UNLOGGED )?(TABLE|SEQUENCE|VIEW|TYPE|FUNCTION) (\w+)")


def our_names() -> list[str]:
    return [name for _, name in our_objects()]


async def grants_on_ours(conn: Connection) -> list[str]:
    """As statements that make them again."""
    return [grant for (grant,) in await (await conn.execute(_GRANTS, [our_names()])).fetchall()]


async def drop_ours(conn: Connection) -> None:
    """Refuses if anything of the site's own would go too."""
    objects = [*our_objects(), ("TABLE", "migrations")]
    indexes = _in_migrations(r"^CREATE (?:UNIQUE )?INDEX (\w+)")
    attached = await conn.execute(_ATTACHED, [[name for _, name in objects], indexes])
    theirs = [description for (description,) in await attached.fetchall()]
    try:
        for kind in ("VIEW", "TABLE", "SEQUENCE", "FUNCTION", "TYPE"):
            if names := [name for its_kind, name in objects if its_kind == kind]:
                await conn.execute(f"DROP {kind} IF EXISTS {', '.join(names)}")
    except psycopg.errors.DependentObjectsStillExist as error:
        theirs += (error.diag.message_detail or str(error)).splitlines()
    if theirs:
        raise CorralError(
            f"a restore would drop what is not corral's: {'; '.join(theirs)}\n"
            "Nothing was changed. Save their definitions and drop them, restore, then create them again."
        )
