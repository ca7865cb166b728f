import pytest

# The GPU report may run in an environment that lacks the optional libraries.
pytest.importorskip("transformers")
pytest.importorskip("open_clip")
