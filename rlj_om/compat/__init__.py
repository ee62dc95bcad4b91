"""All that depends on the private parts of pydantic, redis-om and redis-py, or on the version of Python.

Importing it tries those parts, so that a release which has changed one fails here, and not by storing a wrong value.
"""

from importlib import import_module, metadata

for _module, _package in (("pydantic", "pydantic"), ("redis_om", "redis-om"), ("redis", "redis")):
    try:
        import_module(f"rlj_om.compat.probes.of_{_module}").probe()
    except Exception as _error:
        raise ImportError(
            f"rlj-om cannot work with {_package} {metadata.version(_package)}, in which something that it relies on "
            f"is different ({type(_error).__name__}: {_error}). Upgrade rlj-om, or install another version of "
            f"{_package}."
        ) from _error
