"""The statements that ask PostgreSQL what a database has. Those about tables start with the table's oid."""

# These fix the text that values are sent as, whatever the server's or the user's own settings are.
SETTINGS = """
select set_config('datestyle', 'ISO', true), set_config('intervalstyle', 'postgres', true),
    set_config('timezone', 'UTC', true), set_config('extra_float_digits', '3', true),
    set_config('bytea_output', 'hex', true), set_config('standard_conforming_strings', 'on', true)
"""

_USERS_SCHEMAS = "(select oid from pg_namespace where nspname !~ '^pg_' and nspname <> 'information_schema')"

# `root` is the table that a partition's rows are read through, if the search path has it.
RELATIONS = f"""
select c.oid, relname as name, relkind::text as kind, nspname as schema, pg_table_is_visible(c.oid) as visible,
    case when relispartition and pg_table_is_visible(pg_partition_root(c.oid))
        then pg_partition_root(c.oid)::oid end as root,
    row_security_active(c.oid) as hides_rows,
    array(select inhrelid::regclass::text from pg_inherits where inhparent = c.oid and relkind = 'r') as heirs
from pg_class c join pg_namespace n on n.oid = relnamespace
where relkind in ('r', 'p', 'v', 'm', 'f', 'S') and n.oid in {_USERS_SCHEMAS} order by relname
"""

TYPES = """
select t.oid, typname as name, typtype::text as kind, typnamespace = 'pg_catalog'::regnamespace as built_in,
    typbasetype as base, typtypmod as modifier, typnotnull as required, pg_get_expr(typdefaultbin, 0) as default,
    case when typinput = 'array_in'::regproc and typdelim = ',' then typelem end as element,
    array(select enumlabel::text from pg_enum where enumtypid = t.oid order by enumsortorder) as labels,
    array(select conname::text from pg_constraint where contypid = t.oid and contype = 'c') as checks
from pg_type t
"""

COLUMNS = f"""
select attrelid, attname as name, atttypid as type, atttypmod as modifier, attnotnull as required,
    format_type(atttypid, atttypmod) as declared, attgenerated <> '' as generated,
    pg_get_expr(adbin, adrelid) as default,
    (select collname from pg_collation
        where oid = attcollation and collname not in ('default', 'C', 'POSIX', 'ucs_basic')) as collation,
    case when attidentity <> '' then pg_get_serial_sequence(attrelid::regclass::text, attname)::regclass::oid
        when pg_get_expr(adbin, adrelid) ~ '^nextval[(][^()]*[)]$' then (
            select min(refobjid) from pg_depend join pg_sequence on seqrelid = refobjid
            where classid = 'pg_attrdef'::regclass and objid = d.oid and refclassid = 'pg_class'::regclass
        ) end as sequence
from pg_attribute join pg_class c on c.oid = attrelid left join pg_attrdef d on adrelid = attrelid and adnum = attnum
where attnum > 0 and not attisdropped and relkind in ('r', 'p', 'f') and relnamespace in {_USERS_SCHEMAS}
order by attnum
"""

SEQUENCES = """
select seqrelid as oid, seqrelid::regclass::text as quoted_name, seqincrement = 1 and not seqcycle as counts_by_one,
    has_sequence_privilege(seqrelid, 'select') as readable
from pg_sequence
"""


def _names(table: str, numbers: str) -> str:
    """Return the SQL for an array of column names, given SQL for a table's oid and for an array of column numbers."""
    return f"""array(
        select attname::text from unnest({numbers}) with ordinality as part(number, place)
        left join pg_attribute on attrelid = {table} and attnum = number order by place)"""


# It leaves out the copies that partitions and inheriting tables have of their parent's constraints.
CONSTRAINTS = f"""
select conrelid, conname as name, contype::text as kind, {_names("conrelid", "conkey")} as columns,
    case when pg_table_is_visible(confrelid) then (select relname::text from pg_class where oid = confrelid)
        else confrelid::regclass::text end as parent,
    {_names("confrelid", "confkey")} as parent_columns,
    confdeltype::text as on_delete, confupdtype::text as on_update
from pg_constraint where contype in ('f', 'c', 'x') and conparentid = 0 and conislocal order by conname
"""

INDEXES = f"""
select indrelid, relname as name, indisprimary as is_key, indisunique as is_unique,
    {_names("indrelid", "(indkey::int2[])[0 : indnkeyatts - 1]")} as columns, indoption::int2[] as options,
    indpred is null and indexprs is null and amname = 'btree' and indisvalid as is_plain,
    pg_get_indexdef(indexrelid) as definition
from pg_index join pg_class c on c.oid = indexrelid join pg_am a on a.oid = relam
where not relispartition and not indisexclusion and relnamespace in {_USERS_SCHEMAS} order by relname
"""

TABLE_EXTRAS = """
select tgrelid, 'trigger' as kind, tgname as name from pg_trigger where not tgisinternal and tgparentid = 0
union all select ev_class, 'rule', rulename from pg_rewrite
union all select polrelid, 'row security policy', polname from pg_policy
order by 2, 3
"""

ROUTINES = f"""
select distinct proname from pg_proc p
where pronamespace in {_USERS_SCHEMAS} and pg_function_is_visible(p.oid) and not exists (
    select from pg_depend where classid = 'pg_proc'::regclass and objid = p.oid and deptype in ('e', 'i'))
order by 1
"""

SORTS_BY_CODE_POINT = """
select array_agg(letter order by letter) = array['B', 'a'] from unnest(array['a', 'B']) as letter
"""

HAS_LARGE_OBJECTS = "select exists (select from pg_largeobject_metadata)"
