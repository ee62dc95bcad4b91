"""Web pages for browsing and editing every model's rows. They need the `admin` extra."""

try:
    from rlj_om.admin.site import mount
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'The admin needs {error.name}: pip install "rlj-om[admin]"', name=error.name) from None

__all__ = ["mount"]
