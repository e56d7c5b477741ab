"""The one thing that tests download."""

import pytest


def skip_without_dinov2():
    try:
        pytest.importorskip("transformers").AutoModel.from_pretrained("facebook/dinov2-small")
    except OSError as error:
        pytest.skip(f"facebook/dinov2-small cannot be downloaded: {error}")
