from tests.data.conftest import token_cache  # noqa: F401
