import pytest

pytest.register_assert_rewrite("tests.kit", "tests.http_kit", "tests.chaos")
