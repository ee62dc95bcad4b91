"""Which of redis-om's tests are not about behaviour, and which fail here on purpose."""

import re

# These test its migration files, its parser of RediSearch's replies, its client, or a mock in place of a server.
OTHER_MODULES = (
    "test_cli_migrate",
    "test_hash_field_expiration_support",
    "test_primary_key_loading",
    "test_redis_type",
    "test_redisvl_integration",
    "test_schema_migrator",
    "test_search_reply",
)
# A test that has one of these inspects its RediSearch text, or its private state.
NOT_BEHAVIOUR = re.compile(
    r"get_query|\.query\b|redisearch_schema|schema_for_fields|FT\.|_model_cache|PartialModel|mock\.|\.separator|"
    r"model_fields"
)

# By the words in the first column of the table in docs/guides/from-redis-om.md.
DIFFERENCES = {
    "`Field(expire=)`, `expire_field`": [
        "test_hash_field_expiration::test_expire_field_sets_ttl",
        "test_hash_field_expiration::test_field_ttl_returns_remaining_time",
        "test_hash_field_expiration::test_persist_field_removes_expiration",
        "test_hash_field_expiration::test_save_with_field_expirations_param",
        "test_hash_field_expiration::test_field_expires_after_ttl",
    ],
    "A naive datetime": ["test_datetime_fix::test_hash_model_datetime", "test_datetime_fix::test_json_model_datetime"],
    "An aware datetime": ["test_datetime_fix::test_hash_model_timezone", "test_datetime_fix::test_json_model_timezone"],
    "A value of the wrong type, `a and b`, `1 < x < 3`": [
        "test_hash_model::test_case_sensitive",
        "test_hash_model::test_xfix_queries",
        "test_json_model::test_xfix_queries",
        "test_json_model::test_boolean",
    ],
    "`sort_by`": ["test_hash_model::test_sorting", "test_json_model::test_sorting"],
    "Two primary keys": ["test_hash_model::test_primary_key_model_error"],
    "A custom primary key": ["test_hash_model::test_values_method_all_fields"],
    "`save(pipeline=p, nx=True)`": ["test_hash_model::test_save_nx_with_pipeline_raises_error"],
    "A subclass of an indexed model": ["test_json_model::test_model_raises_error_if_inherited_from_indexed_model"],
    "A model without `index=True`": ["test_json_model::test_non_indexed_model_raises_error_on_save"],
    "`separator`": ["test_tag_separator::test_default_separator_still_works"],
}


def is_difference(test):
    return any(test.startswith(start) for starts in DIFFERENCES.values() for start in starts)
